"""The reviewer for with_toolsandbox.py. It holds each call against what the user said, and what earlier calls gave."""

import re

from stepin import Request, Verdict


def review(request: Request) -> Verdict:
    said = " ".join(request.context["user"])
    known = " ".join([said, *(str(turn.result) for turn in request.history if turn.error is False)])
    proposed = [call.arguments for call in request.calls]
    if any(str(each.get("person_id", "")) not in known for each in proposed):
        return Verdict("block", "Neither the user nor a tool gave you that id. Do not guess.")
    corrected = [_corrected(each, said, known) for each in proposed]
    return Verdict("approve") if corrected == proposed else Verdict("replace", arguments=corrected)


def _corrected(arguments, said, known):
    numbers = re.findall(r"\+\d+", said)
    if len(numbers) == 1 and str(arguments.get("phone_number", "")) not in known:
        return {**arguments, "phone_number": numbers[0]}
    if arguments.get("on") and said.lower().startswith("turn off"):
        return {**arguments, "on": False}
    return arguments
