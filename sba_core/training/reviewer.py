"""The held-out loss and the sample pictures that go with each save."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from PIL import Image

from ..adapter import Adapter
from ..data.cache import Text
from ..data.examples import Examples, Progress
from ..data.pictures import to_picture
from ..errors import SBAError
from ..gates.study import Movement
from ..log import news
from .evaluation import AdaptedModel, EncodedPrompt, fixed_noise_loss, sample
from .host import Denoiser, Host, is_out_of_memory
from .job import Report
from .settings import Settings

MAX_PROMPTS = 16


def typed_prompts(settings: Settings) -> list[str]:
    """The sample prompts, one from each line of `sample_prompt`."""
    prompts = [line.strip() for line in settings.sample_prompt.splitlines() if line.strip()]
    if len(prompts) > MAX_PROMPTS:
        raise SBAError(f"There are {len(prompts)} sample prompts; the most is {MAX_PROMPTS}.")
    return prompts


class Reviewer:
    """Judges each save on the same noise, seeds and prompts. Make it while CLIP is loaded.

    `by_look` has the examples of each look that trains.
    """

    def __init__(
        self,
        host: Host,
        examples: Examples,
        by_look: Sequence[Examples],
        settings: Settings,
        progress: Progress,
    ) -> None:
        self.host = host
        self.examples = examples
        self.settings = settings
        self.progress = progress
        self.prompts: list[tuple[str, Text]] = []  # one for each sample
        if not settings.samples:
            return

        # Each prompt gets a picture, or with none typed, each look.
        typed = [(text, examples.cache.add_caption(text)) for text in typed_prompts(settings)]
        choices = [[prompt] for prompt in typed]
        if not typed:
            for own in by_look:
                choices.append(
                    [(e.caption, e.text) for e in own.with_distinct_texts(settings.samples)]
                )
        for i in range(max(settings.samples, len(choices))):
            turn, which = divmod(i, len(choices))
            self.prompts.append(choices[which][turn % len(choices[which])])

    def report(
        self, denoiser: Denoiser, adapter: Adapter, step: int, movements: dict[str, Movement],
        *, with_samples: bool = True,
    ) -> Report:  # fmt: skip
        model = AdaptedModel(denoiser, adapter)
        examples = self.examples
        loss = None
        if examples.held_out:
            with _if_it_fits("The held-out loss"):
                count = partial(self.progress, "Held-out loss")
                loss = fixed_noise_loss(
                    examples.held_out, examples.cache, denoiser, model, count,
                    self.settings.unmasked_weight,
                )  # fmt: skip

        pictures, labels = [], []
        with _if_it_fits("A sample picture"):
            for seed, (words, text) in enumerate(self.prompts if with_samples else []):
                pictures.append(self._sample(model, words, text, seed))
                uncalled = "" if any(model.called(words or None)) else " (calls no look)"
                labels.append(f"Step {step}{uncalled}: {words}".removesuffix(": "))
        return Report(step, movements, loss, pictures, labels)

    def _sample(self, model: AdaptedModel, words: str, text: Text, seed: int) -> Image.Image:
        cache = self.examples.cache
        positive = EncodedPrompt(words or None, *cache.embedding(text))
        negative = EncodedPrompt("", *cache.embedding(self.examples.empty))
        count = partial(self.progress, "Sampling")
        guidance = self.host.guidance
        side = self.settings.resolution
        latent = sample(model, positive, negative, side, seed, guidance, count=count)
        return to_picture(self.host.decode(latent)[0])


@contextmanager
def _if_it_fits(what: str) -> Iterator[None]:
    """Turns running out of memory into a warning, as a run can do without its review."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        news.warning("%s doesn't fit in memory beside training, and was skipped.", what)
