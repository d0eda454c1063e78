"""Limits on inputs, set above real use and checked before memory is taken."""

from fecam_cli.errors import FecamError

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million
MAX_SERVED_PIXELS, MAX_BODY_BYTES = 64_000_000, 32 << 20  # of one request to the server
MAX_IMAGE_SIZE = 2048  # side of the network's input
MAX_FEATURE_DIM = 8192  # one covariance of this width takes 0.5 GB
MAX_CLASSES = 50_000  # ImageNet-21k has 21,843
MAX_COUNTER_EXAMPLES = 5_000
MAX_PAGE_PHOTOS = 50_000  # on the page of `teach`, which holds the features of all
FEWEST_TO_ADAPT_ON = 100  # images


def check_feature_dim(feature_dim: int, origin: object) -> None:
    """Refuse features that are too wide. The error says that `origin` has them."""
    if feature_dim > MAX_FEATURE_DIM:
        raise FecamError(
            f"{origin} has features of width {feature_dim:,}, above the limit of "
            f"{MAX_FEATURE_DIM:,}",
            "pool them or reduce them with PCA first",
        )


def check_class_count(count: int, origin: object) -> None:
    """Refuse more classes than the limit. The error says that `origin` has them."""
    if count > MAX_CLASSES:
        raise FecamError(
            f"{origin} has {count:,} classes, above the limit of {MAX_CLASSES:,}",
            "check that its labels are classes and not sample names",
        )


def check_counter_example_count(count: int) -> None:
    """Refuse more counter-examples than every answer can afford to be compared with."""
    if count > MAX_COUNTER_EXAMPLES:
        raise FecamError(
            f"that would make {count:,} counter-examples, above the limit of "
            f"{MAX_COUNTER_EXAMPLES:,}",
            "give about ten photos of each kind",
        )


def check_page_photo_count(count: int, origin: object) -> None:
    """Refuse more photos than the page of `teach` can keep up with."""
    if count > MAX_PAGE_PHOTOS:
        raise FecamError(
            f"{origin} has {count:,} photos, above the page's limit of {MAX_PAGE_PHOTOS:,}",
            "teach from a part of them, and then give all to `fecam sort`",
        )
