"""Language models behind an OpenAI-compatible endpoint."""

from loadgen.targets.traits import Traits

TRAITS = Traits(
    kind="openai",
    target=f"{__name__}.target:OpenAiTarget",
    label="OpenAI API",
    protocols=("http",),
    options=("endpoint", "prompt_tokens", "output_tokens", "session_concurrency"),
    path=True,
    tokens=True,
    streams=True,
    sequences=True,
)
