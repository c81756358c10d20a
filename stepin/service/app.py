"""The routes of the decision service."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Annotated, Any
from urllib.parse import unquote

from ope.errors import InputError, LogError, needing
from ope.policy import Policy
from stepin.hooks.hosts import HOSTS, Host
from stepin.live.calls import Call
from stepin.live.database import LogWriteError
from stepin.live.ledger import KeyReused
from stepin.live.outcome_tables import OutcomeRow
from stepin.live.outcomes import episode_id, outcome_columns
from stepin.live.remote import Name, NotFound, RemoteEpisodes
from stepin.live.trial import Trial
from stepin.service import bodies
from stepin.service.hooks import Hooks
from stepin.service.status import StatusPage
from stepin.serving import guard

with needing("serve"):
    from fastapi import FastAPI, Header, Request
    from fastapi.responses import HTMLResponse, JSONResponse

_STATUSES = {LogWriteError: 503, NotFound: 404, KeyReused: 409, LogError: 409, InputError: 422}  # the first that fits
_REFUSALS = {
    400: "The body cannot be parsed.",
    401: "The token is missing or wrong.",
    403: "There is no token, and the request does not name localhost.",
    404: "There is no such episode or step.",
    409: "It contradicts the log: the key belongs to another call, or the episode has ended or has another outcome.",
    413: "The request is over 4 MiB.",
    422: "A field is missing or wrong.",
    500: "A function of the trial's own, such as its barrier, raised an error. The call must not run.",
    503: "The file cannot be written. Try again with the same key.",
}


class _Json(JSONResponse):
    """Escapes all but ASCII, because a user's text may hold half of a surrogate pair, which UTF-8 cannot."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def make_app(trial: Trial, token: str | None = None, policies: Mapping[str, Policy] | None = None) -> FastAPI:
    """Return the service, which closes the trial when it stops. Its page shows the gains of `policies`, if any."""
    episodes = RemoteEpisodes(trial)
    design, page = episodes.design, StatusPage(episodes.design, episodes.database.path, policies)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        page.close()
        await asyncio.to_thread(trial.close)

    app = FastAPI(
        title="stepin decision service",
        version=metadata.version("stepin"),
        lifespan=lifespan,
        docs_url=None,  # Its page would load scripts from the network.
        redoc_url=None,
        responses={status: {"model": bodies.Refusal, "description": text} for status, text in _REFUSALS.items()},
    )
    guard(app, token)

    @app.exception_handler(InputError)
    def refuse_input(_: Request, error: InputError) -> _Json:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return _Json({"detail": str(error).replace(str(episodes.database.path), episodes.database.path.name)}, status)

    @app.get("/health")
    async def health() -> bodies.Health:
        """Say that the service is up, and what a client needs to know of its trial."""
        return bodies.Health.model_validate(
            {"phase": design.phase, "fallback": design.panel.fallback, "timeout": design.panel.timeout}
        )

    @app.post("/v1/decide", response_model=bodies.Decided)
    async def decide(body: bodies.Decide) -> _Json:
        """Draw an arm for a call, and have it reviewed if that is a treatment."""
        calls = [Call(each.tool, each.arguments) for each in (body, *body.more_calls)]
        try:
            decision = await episodes.decide(
                body.name, calls, body.features, body.key, context=body.context, refusal=body.refusal
            )
        except InputError:
            raise
        except Exception as cause:
            text = design.redactor.clean(repr(cause))
            logging.getLogger("stepin").error("A call could not be decided: %s", text)
            return _Json({"detail": f"A function of the trial's own raised {text}."}, 500)
        arguments, more = decision.call and decision.call.arguments, [call.arguments for call in decision.calls[1:]]
        shared = ("step", "arm", "propensity", "message", "arm_name", "eligible", "reason")
        answer = {name: getattr(decision, name) for name in shared}
        answer |= {"run": bool(decision.calls), "arguments": arguments, "more_arguments": more}
        return _Json(answer | {"verdict": decision.verdict and decision.verdict.kind})

    @app.post("/v1/record")
    async def record(body: bodies.Record) -> bodies.Recorded:
        """Store what a call gave, for later reviewers and the feature `errors`."""
        result = body.error if body.result is None and not isinstance(body.error, bool) else body.result
        failed = body.error not in (None, False, "")  # JavaScript writes an Error as {}.
        return bodies.Recorded(recorded=await episodes.record(body.name, body.step, result, failed, body.proximal))

    @app.post("/v1/finish")
    async def finish(body: bodies.Finish) -> bodies.Ended:
        """End an episode. Sending the same outcomes again changes nothing."""
        return bodies.Ended(**await episodes.finish(body.name, _outcomes(body), body.crashed, body.unlogged))

    @app.post("/v1/outcomes")
    async def outcomes(body: bodies.LateOutcomes) -> bodies.Counts:
        """Store outcomes that arrive after their episodes. This is what `stepin finish` calls."""
        rows = [
            OutcomeRow(row.place or f"Row {number}", episode_id(row.episode), row.attempt, row.task, _outcomes(row))
            for number, row in enumerate(body.rows, start=1)
        ]
        return bodies.Counts(**await episodes.finish_many(rows, body.add_unknown))

    @app.get("/", response_class=HTMLResponse)
    async def status() -> HTMLResponse:
        """Show the running trial."""
        return HTMLResponse((await page.render()).encode(errors="replace"))

    hooks = Hooks(episodes)
    for host in HOSTS.values():
        app.post(f"/hooks/{host.name}", response_model=dict[str, Any], name=host.name)(_hook_route(hooks, host))
    return app


def _hook_route(hooks: Hooks, host: Host) -> Callable[..., Coroutine[Any, Any, _Json]]:
    async def hook(
        event: bodies.HookEvent,
        x_stepin_episode: Annotated[str, Header(max_length=600, description="Default: the session's id.")] = "",
        x_stepin_task: Annotated[str, Header(max_length=10_000)] = "",
        x_stepin_fallback: Annotated[str, Header(description="approve or block. Default: the trial's.")] = "",
    ) -> _Json:
        """Take the agent's own hook event, and answer in its own form. Control and approval are answered with {}."""
        name = Name(unquote(x_stepin_episode).strip() or event.session_id, None, unquote(x_stepin_task).strip() or None)
        return _Json(await hooks.answer(host, event, name, unquote(x_stepin_fallback)))

    return hook


def _outcomes(body: bodies.Finish | bodies.LateOutcome) -> dict[str, float]:
    return outcome_columns(**(body.outcomes or {}) | ({} if body.outcome is None else {"outcome": body.outcome}))
