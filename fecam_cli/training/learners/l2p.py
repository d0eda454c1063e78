"""`l2p`: Wang et al., "Learning to Prompt for Continual Learning" (CVPR 2022), as in their code.

A frozen ViT gets learned prompts in front of its tokens. Of a pool of prompts, an image takes those
whose keys are nearest to its plain feature. The head reads the mean of the prompts' outputs.

    loss = CE among the task's own classes − pull · Σ cosine(feature, key) over the chosen keys

Each image chooses for itself. The authors' code lets a whole batch vote, which at test time tells
the task from the order of the test images.
"""

from collections.abc import Iterator

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.errors import UsageError
from fecam_cli.training.learner import Learner, Phase
from fecam_cli.training.trainer import Batch


class PromptedViT(nn.Module):
    def __init__(self, vit: VisionTransformer, pool: int, length: int, chosen: int) -> None:
        super().__init__()
        self.vit, self.chosen = vit, min(chosen, pool)
        self.prompts = nn.Parameter(torch.empty(pool, length, vit.embed_dim).uniform_(-1, 1))
        self.keys = nn.Parameter(torch.empty(pool, vit.embed_dim).uniform_(-1, 1))

    def features_and_cosines(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (N, D), and each image's cosines to the keys that it chose."""
        vit = self.vit
        queries = nnf.normalize(vit(images).float())
        cosines, choices = (queries @ nnf.normalize(self.keys).T).topk(self.chosen)
        # An embedding adds up its gradients in a fixed order, which plain indexing does not.
        prompts = nnf.embedding(choices, self.prompts.flatten(1)).view(
            len(images), -1, vit.embed_dim
        )
        tokens = torch.cat([prompts, vit._pos_embed(vit.patch_embed(images))], dim=1)
        outputs = vit.norm(vit.blocks(vit.norm_pre(tokens)))
        return vit.fc_norm(outputs[:, : prompts.shape[1]].mean(dim=1)).float(), cosines.float()

    def forward(self, images: Tensor) -> Tensor:
        return self.features_and_cosines(images)[0]


class L2p(Learner):
    epochs = 5
    optimizer = "adam"
    lr = 0.001875
    weight_decay = 0.0
    batch_size = 16
    milestones = ()
    pool = 10
    length = 5  # tokens in a prompt
    chosen = 5
    pull = 0.1
    FIRST_TASK = "frozen"
    NEEDS_PREVIOUS = False
    TAKES_DOMAINS = True

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        if type(backbone) is not VisionTransformer:
            raise UsageError(
                "l2p needs a plain ViT as its backbone",
                "give its row one, as in 'l2p(backbone=vit_b16_in21k)'",
            )
        super().build(PromptedViT(backbone, self.pool, self.length, self.chosen), feature_dim)

    def phases(self) -> Iterator[Phase]:
        prompted = self.network.backbone
        yield Phase(learns=[prompted.prompts, prompted.keys, self.network.head])

    def loss(self, batch: Batch) -> Tensor:
        features, cosines = self.network.backbone.features_and_cosines(batch.images)
        loss = self.task_loss(self.network.logits(features), batch)
        return loss - self.pull * cosines.sum(dim=1).mean()


LEARNER = L2p
