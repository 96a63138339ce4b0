"""The variables by which a chat template turns reasoning on and off, and the efforts that it knows."""

from tailrace.server.text.renderer import QUESTION, Renderer, mark
from tailrace.server.text.request import Json

SWITCHES = ("enable_thinking", "thinking", "reasoning")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
USUAL_EFFORTS = ("low", "medium", "high")


class ThinkingControls:
    def __init__(self, renderer: Renderer):
        def prompt(**variables: object) -> str:
            return renderer.probe([QUESTION], variables=variables)

        self._switches = [name for name in SWITCHES if prompt(**{name: True}) != prompt(**{name: False})]
        on = dict.fromkeys(self._switches, True)
        unknown = prompt(**on, reasoning_effort=mark("effort"))
        if mark("effort") in unknown:  # it prints whatever it is given
            self._efforts = list(USUAL_EFFORTS)
            return
        prompts = {effort: prompt(**on, reasoning_effort=effort) for effort in EFFORTS}
        self._efforts = [effort for effort, text in prompts.items() if text and text != unknown]
        if self._efforts and unknown:  # the level that it falls back on is one more
            self._efforts += [effort for effort in EFFORTS if prompts[effort] == unknown][-1:]

    def variables(self, thinking: bool | None, effort: str | None) -> Json:
        if thinking is None and effort:
            thinking = effort != "none"
        if thinking is None:
            return {}
        variables: Json = dict.fromkeys(self._switches, thinking)
        if not thinking:
            effort = "none"
        elif not effort and not self._switches and "none" in self._efforts:
            effort = "medium"
        if effort and self._efforts:
            variables["reasoning_effort"] = self._nearest(effort)
        return variables

    def _nearest(self, effort: str) -> str:
        """The higher of two that are equally near. A word of the template's own is passed on."""
        if effort not in EFFORTS:
            return effort
        wanted = EFFORTS.index(effort) + 0.1
        return min(self._efforts, key=lambda known: abs(EFFORTS.index(known) - wanted))
