"""Options that several commands share. Their values are checked by the verbs, not here."""

from typing import Annotated, Any

import typer


def option(metavar: str, help_text: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help_text, rich_help_panel=panel, show_default=False
    )


def switch(name: str, help_text: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=help_text, rich_help_panel=panel)


DATA, MODEL, RUN, EVALUATION, RESOURCES = "Data", "Model", "Run", "Evaluation", "Resources"
Text = str | None

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a checkpoint or a hub name.")
]
Images = Annotated[Text, option("DIR", "Where the images are, if they are not found.", DATA)]
Labels = Annotated[
    Text, option("FILE", "Class names: a label map, classes.txt or data.yaml.", DATA)
]
Remap = Annotated[list[str] | None, option("OLD=NEW", "Rewrite paths from another machine.", DATA)]
CacheDir = Annotated[
    Text, option("DIR", "Where label indexes are kept; also STEADYDET_CACHE.", DATA)
]
Size = Annotated[Text, option("MIN[,MAX]", "Short side, and the limit of the long side.", MODEL)]
Tile = Annotated[
    int | None, option("N", "Look at N x N pixels at a time, for small objects.", MODEL)
]
Subset = Annotated[
    float | None, option("N|SHARE", "Estimate from a part of the images.", EVALUATION)
]
MaxDets = Annotated[
    int | None, option("N", "Detections kept and scored in an image. Default: 100.", EVALUATION)
]
Protocol = Annotated[Text, option("coco|voc07|voc", "Default: coco.", EVALUATION)]
IouType = Annotated[Text, option("bbox|segm", "Default: all that the detections hold.", EVALUATION)]
Interval = Annotated[bool, switch("--interval", "Add 95% bootstrap intervals.", EVALUATION)]
Ram = Annotated[
    Text, option("SIZE", "RAM budget, like 4G. Default: 80% of what is free.", RESOURCES)
]
Vram = Annotated[
    Text, option("SIZE", "GPU memory budget. Default: most of what is free.", RESOURCES)
]
Device = Annotated[Text, option("NAME", "auto, cpu, cuda, cuda:N or mps.", RESOURCES)]
Precision = Annotated[Text, option("P", "auto, fp32, bf16 or fp16.", RESOURCES)]
Set = Annotated[
    list[str] | None,
    option("KEY=VALUE", "Any other setting, like optimizer.lr=1e-4.", None, "--set"),
]
FileSettings = Annotated[
    list[str] | None,
    option("KEY=VALUE", "What a .pth file leaves open, like detr.class_ids=raw.", None, "--set"),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
