"""What the methods of `Run` that change a classifier return."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Suspect:
    """A photo that looks mislabelled."""

    path: str
    looks_like: str


@dataclass(frozen=True)
class Added:
    """What `add` did for one class. These fields are the keys of `add --json`."""

    label: str | None  # None for counter-examples
    added: int
    repeated: int  # images that the class had already
    total: int
    tested: int = 0  # of the added images, each while it was held out
    accuracy: float | None = None  # on those, in percent
    confused_with: dict[str, int] = field(default_factory=dict)  # their wrong answers, most first
    suspects: list[Suspect] = field(default_factory=list)  # worst first
    needs_more: bool = False  # photos
    indistinct_from: list[str] = field(default_factory=list)  # often taken for each other
    overlaps: list[str] = field(default_factory=list)  # earlier classes that this new one may hurt


@dataclass(frozen=True, kw_only=True)
class Change:
    """What one call did to the classifier. It is false if there was nothing to do."""

    description: str | None  # such as "the renaming of 'hat' to 'cap'"
    classes: list[str]  # all that the classifier has now, in the order learned
    gained: dict[str, int] = field(default_factory=dict)  # images by class; below 0 where lost
    added: list[Added] = field(default_factory=list)  # from `add`, a report on each class
    why_not_improve: str | None = None  # from `add`, if `improve` is unlikely to help

    def __bool__(self) -> bool:
        return self.description is not None
