"""Which looks a run trains: their names, their words, their starts and their places in the file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from ..adapter import MAX_LOOKS, Adapter, Look
from ..data.dataset import Dataset
from ..data.tags import with_words
from ..errors import SBAError, some_of
from ..file_format import MAX_LABEL, MAX_WORDS
from ..storage import digest
from ..words import phrases, says
from .job import Job


@dataclass(frozen=True)
class Goal:
    """One look to train."""

    name: str
    words: str
    folder: str = ""  # whose pictures it learns; "" is all of them
    origin: Look | None = None  # what it starts as
    place: int | None = None  # among the looks of `start_from`; a new look goes after them

    def describe(self) -> str:
        """Such as `ink, a new look, called by "ink"`."""
        start = "a new look"
        if self.origin:
            start = "going on" if self.place is not None else f"starting as {self.origin.name}"
        words = " or ".join(f'"{phrase}"' for phrase in phrases(self.words))
        return f"{self.name}, {start}, " + (f"called by {words}" if words else "always on")


@dataclass(frozen=True)
class Plan:
    """The looks that a run trains, and those of the adapter that it goes on from."""

    goals: list[Goal]
    earlier: tuple[Look, ...] = ()

    @property
    def to_merge(self) -> Look | None:
        """The look whose host part the frozen model must carry while these looks train."""
        origin = self.goals[0].origin
        return origin if origin and origin.host_part else None

    @property
    def untouched(self) -> list[Look]:
        """The earlier looks that don't train."""
        places = {goal.place for goal in self.goals}
        return [look for place, look in enumerate(self.earlier) if place not in places]

    def arranged(self, trained: Sequence[Look]) -> tuple[Look, ...]:
        """All of the file's looks, given one for each goal. The others are the same objects."""
        looks = list(self.earlier)
        for goal, look in zip(self.goals, trained, strict=True):
            if goal.place is None:
                looks.append(look)
            else:
                looks[goal.place] = look
        return tuple(looks)

    def captioned(self, dataset: Dataset) -> Dataset:
        """The dataset with a word of its look in each caption.

        A look that trains on keeps its words, which its folder's name or the trigger may not be.
        """
        words_by_folder = {goal.folder: goal.words for goal in self.goals}
        pictures = []
        for picture in dataset.pictures:
            words = words_by_folder.get(picture.look, "")
            if phrases(words) and not says(picture.training_caption, words):
                word = phrases(words)[0]
                caption = with_words(picture.caption, word)
                picture = replace(picture, caption=caption, kept_tags=picture.kept_tags | {word})
            pictures.append(picture)
        return replace(dataset, pictures=pictures)


def plan_of(job: Job, one_look: bool = False) -> Plan:
    """`one_look` trains all folders as one look with no words, as release 0.1.0 did.

    With folders a trigger calls nothing: as the word of every look, it would call them all.
    """
    source = job.start_from
    if one_look:
        goals = [Goal(job.output.stem[:MAX_LABEL], "")]
    elif job.folders:
        goals = [Goal(folder[:MAX_LABEL], folder, folder) for folder in job.folders]
    else:
        name = next(iter(phrases(job.trigger)), job.output.stem)
        goals = [Goal(name[:MAX_LABEL], job.trigger)]

    if isinstance(source, Adapter):
        plan = Plan(_matched(goals, source, job), source.looks)
    else:
        plan = Plan([replace(goal, origin=source) for goal in goals])
    _check_size(plan)
    _check_words(plan)
    _check_host_parts(plan)
    return plan


def _matched(goals: list[Goal], source: Adapter, job: Job) -> list[Goal]:
    """The goals, each with the look of `source` that it trains on, if there is one."""
    first = source.looks[0]
    if len(source.looks) == 1 and not job.folders:
        name = first.name if job.trigger in ("", first.words) else goals[0].name
        return [Goal(name, job.trigger or first.words, "", first, 0)]
    if not job.folders and not job.trigger:
        names = some_of(source.slider_names, MAX_LOOKS)
        raise SBAError(
            f"{source.name} has several looks: {names}. Say which to train, or name a new one, "
            f"with {job.spell('trigger')} or with {job.spell('folders_as_bases')}."
        )
    as_bases = set(job.folders) & set(first.basis_names)
    if len(source.looks) == 1 and as_bases and not first.words:  # as release 0.1.0 trained folders
        if as_bases != set(job.folders):
            raise SBAError(
                f"{source.name} holds {some_of(as_bases)} as bases of one look that is always on, "
                f"so it can't take a new folder. Train them all without {job.spell('start_from')}."
            )
        return [Goal(first.name, "", "", first, 0)]

    matched: list[Goal] = []
    for goal in goals:
        place = _place_of(goal, source)
        if place is None:
            matched.append(goal)
            continue
        look = source.looks[place]
        if any(other.place == place for other in matched):
            raise SBAError(f"Two folders would both train {look.name}. Make one folder of them.")
        matched.append(Goal(look.name, look.words or goal.words, goal.folder, look, place))
    return matched


def _place_of(goal: Goal, source: Adapter) -> int | None:
    """The look that has the goal's name or, failing that, has it as a word."""
    looks = source.looks
    if len(looks) == 1 and not looks[0].words:  # Version 1 has its trigger only as metadata.
        looks = (replace(looks[0], words=source.trigger),)
    for place, look in enumerate(looks):
        if _same(goal.name, look.name):
            return place
    for place, look in enumerate(looks):
        if any(_same(goal.name, phrase) for phrase in phrases(look.words)):
            return place
    return None


def _same(one: str, other: str) -> bool:
    return says(one, other) and says(other, one)


def _check_size(plan: Plan) -> None:
    count = len(plan.earlier) + sum(goal.place is None for goal in plan.goals)
    if count > MAX_LOOKS:
        raise SBAError(f"That would make {count} looks, and an adapter holds up to {MAX_LOOKS}.")
    if any(len(goal.words) > MAX_WORDS for goal in plan.goals):
        raise SBAError(f"The trigger is longer than {MAX_WORDS} characters.")


def _check_words(plan: Plan) -> None:
    """Refuses a new look that could not be called without another, or the other without it."""
    new = [goal for goal in plan.goals if goal.place is None]
    for goal in new:
        if goal.folder and not phrases(goal.words):
            raise SBAError(f"The folder {goal.folder} has no word in its name to call its look.")
    everyone: list[Look | Goal] = [*plan.earlier, *new]
    for one, other in permutations(everyone, 2):
        if isinstance(one, Look) and isinstance(other, Look):
            continue
        for phrase in phrases(one.words):
            if says(phrase, other.words):
                raise SBAError(
                    f'"{phrase}" in a prompt would call both {one.name} and {other.name}. Give the '
                    'new look\'s folder or trigger a name of its own: "ink" and "inkwash" stay '
                    'apart, but "ink" and "ink wash" don\'t.'
                )


def _check_host_parts(plan: Plan) -> None:
    """A host part is merged into the frozen model, which all of a run's looks share."""
    if len(plan.goals) == 1:
        return
    parts = {}
    for goal in plan.goals:
        part = goal.origin.host_part if goal.origin else None
        key = ""
        if part:
            key = digest(part.model_strength, part.clip_strength, *part.tensors.values())
        parts[key] = goal.name
    if len(parts) > 1:
        raise SBAError(
            f"{some_of(parts.values())} bring different changes to the model or its text encoders "
            "from their LoRAs. Train one of them at a time."
        )
