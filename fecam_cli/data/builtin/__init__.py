"""The field's data sets, which are known by name and by layout. Each module defines its own."""

from fecam_cli.data.builtin import cifar, core50, cub, digits, imagenet, miniimagenet

BUILTIN = {
    each.name: each
    for each in (
        digits.DIGITS,
        cifar.CIFAR10,
        cifar.CIFAR100,
        imagenet.TINY,
        imagenet.SUBSET,
        imagenet.IMAGENET1K,
        imagenet.RENDITIONS,
        core50.CORE50,
        cub.CUB200,
        miniimagenet.MINI,
    )
}


def builtin_name(text: str) -> str | None:
    """Return the name of the built-in data set that `text` means, in whatever spelling."""
    return next((name for name, each in BUILTIN.items() if each.is_called(text)), None)
