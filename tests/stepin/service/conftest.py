from contextlib import ExitStack

import pytest

import ope
import stepin


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    pytest.importorskip("uvicorn", reason="the serve extra is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("STEPIN_TOKEN", "STEPIN_TASK", "STEPIN_EPISODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "trial.db"


@pytest.fixture
def serve(db, quiet):
    """Starts a service with these settings of `Trial`. Its client checks answers against the OpenAPI description."""
    import httpx
    import jsonschema

    from tests.stepin.service import serving

    def start(reviewer=serving.reviewer, token=None, port=0, **settings):
        if not {"design", "router", "plan"} & settings.keys():
            settings.setdefault("propensity", 1.0)
        trial = stepin.Trial(db, reviewer, **{"deadline": 3600} | settings)
        url = stack.enter_context(serving.in_thread(trial, port, token=token))
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        http = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False))
        api = http.get("/openapi.json").json()

        def check(response):
            described = api["paths"][response.request.url.path][response.request.method.lower()]["responses"]
            ((kind, content),) = described[str(response.status_code)]["content"].items()
            response.read()
            if kind == "application/json":
                jsonschema.validate(response.json(), content["schema"] | {"components": api["components"]})

        http.event_hooks["response"], http.url = [check], url
        return http

    with ExitStack() as stack:
        start.stop = stack.close
        yield start


@pytest.fixture
def rows(db, quiet):
    return lambda: ope.read_log(db, phase="all").to_frame()


@pytest.fixture
def status(db, quiet):
    return lambda: ope.check(ope.read_log(db, phase="all")).to_frame().iloc[0]
