"""CUB-200-2011. Its folders' names start with their class numbers, so text order is label order."""

from fecam_cli.data.builtin.base import Archive, Builtin
from fecam_cli.data.readers import numbered
from fecam_cli.settings import Settings

CUB200 = Builtin(
    name="cub200",
    classes=200,
    aliases=("cub", "CUB_200_2011"),
    layout=numbered.LAYOUT,
    read=lambda root: numbered.read(root, Settings()),
    matches=lambda root: (root / "images/001.Black_footed_Albatross").is_dir(),
    may_match=numbered.matches,
    archive=Archive(
        "CUB_200_2011.tgz",
        "CUB_200_2011",
        "97eceeb196236b17998738112f37df78",
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    ),
)
