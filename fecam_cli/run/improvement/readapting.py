"""Making the adapters again without a class that was forgotten."""

import logging
from dataclasses import replace

from fecam_cli.limits import FEWEST_TO_ADAPT_ON
from fecam_cli.run.context import Context
from fecam_cli.run.improvement.candidates import Candidate, Variations
from fecam_cli.run.improvement.finding import TaughtPhotos, find_photos
from fecam_cli.run.improvement.preparing import new_runner, obstacle
from fecam_cli.run.improvement.swapping import swap
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.run.photo_defaults import usual_side
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)


def can_adapt_again(context: Context) -> bool:
    """Return whether the run's network is a pretrained one with adapters that fecam can replace."""
    files = context.files
    network = files.stats.source.network if files.stats else None
    is_own = network and files.backbone and files.backbone.weights == network.weights
    return bool(is_own and files.backbone and files.backbone.is_of_photos and not obstacle(context))


def adapt_again(context: Context, encoders: LoadedEncoders, photos: TaughtPhotos) -> Candidate:
    """Replace adapters that have learned from a forgotten class, by the same training without it.

    Where the other photos are too few to adapt on, the pretrained network takes their place.
    """
    assert context.files.backbone is not None
    earlier = Settings.recorded(context.files.backbone.settings)
    log.info("Making the network again without what was forgotten")
    runner = new_runner(context, encoders, photos)
    candidate = runner.present.candidate.frozen
    if len(photos.classes) > 1 and sum(map(len, photos.classes.values())) >= FEWEST_TO_ADAPT_ON:
        training = earlier.only("epochs", "lr", "weight_decay", "seed")
        candidate = runner.adapted(candidate, replace(training, img_size=earlier.train_size))
    else:
        log.warning("too few photos are left to adapt on, so the pretrained network returns")
        if context.files.backbone.validation is None:  # `improve` chose the size for its adapters
            variations = Variations(context.asked.only("network"), usual_side(photos.samples))
            candidate = variations.default_input(candidate)
    trial = runner.finished(candidate) or runner.run(
        candidate, runner.encoder(candidate), runner.present.seconds
    )
    swap(runner, trial, None)
    log.info("The network is now %s, and keeps nothing of what was forgotten", candidate.describe())
    return candidate


def adapt_again_if_possible(context: Context, encoders: LoadedEncoders) -> None:
    """Make the network forget too, if the other classes' photos are at hand. Else say why not."""
    photos = find_photos(context, [])
    if not photos.missing:
        adapt_again(context, encoders, photos)
        return
    log.warning(
        "the network keeps what it learned from the forgotten photos. It cannot be adapted again "
        "without them, as %s. To finish, name the folders that have those: `fecam improve FOLDER`",
        photos.describe_missing(),
    )
