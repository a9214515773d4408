"""The same generated boxes in each text format. Each writer returns a label file that it wrote."""

import io
import json
import random

from PIL import Image

WIDTH, HEIGHT = 640, 480
CLASSES = ["cat", "dog", "bird"]


def scene(images, objects):
    """For each image: its name, and its objects as class, x, y, width, height."""
    rng = random.Random(0)
    for image in range(images):
        boxes = [
            (
                rng.choice(CLASSES),
                rng.randrange(400),
                rng.randrange(300),
                *rng.sample(range(9, 150), 2),
            )
            for _ in range(objects)
        ]
        yield f"{image:07}.png", boxes


def write(path, pieces):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)
    return path


def joined(opening, entries, closing):
    yield opening
    for count, entry in enumerate(entries):
        yield ",\n" * bool(count) + entry
    yield closing


def triangle(x, y, w, h):
    return [(x, y), (x + w, y), (x, y + h)]


def voc(folder, images):
    for name, boxes in images:
        objects = "".join(
            f"<object><name>{label}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}"
            f"</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
            for label, x, y, w, h in boxes
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        text = f"<annotation><filename>{name}</filename>{size}\n{objects}</annotation>\n"
        file = write(folder / "Annotations" / f"{name[:-4]}.xml", [text])
    return file


def yolo(folder, images):
    write(folder / "data.yaml", [f"train: images\nnc: {len(CLASSES)}\nnames: {CLASSES}\n"])
    Image.new("1", (WIDTH, HEIGHT)).save(picture := io.BytesIO(), "PNG")
    (folder / "images").mkdir(exist_ok=True)
    for name, boxes in images:
        rows = []
        for count, (label, x, y, w, h) in enumerate(boxes):
            points = triangle(x, y, w, h) if count % 4 == 1 else [(x + w / 2, y + h / 2), (w, h)]
            shares = " ".join(f"{px / WIDTH:.6f} {py / HEIGHT:.6f}" for px, py in points)
            rows.append(f"{CLASSES.index(label)} {shares}\n")
        (folder / "images" / name).write_bytes(picture.getvalue())
        file = write(folder / "labels" / f"{name[:-4]}.txt", rows)
    return file


def csv(folder, images):
    def rows():
        yield "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        for name, boxes in images:
            for label, x, y, w, h in boxes:
                yield f"{name},{WIDTH},{HEIGHT},{label},{x}.5,{y},{x + w},{y + h}\n"

    return write(folder / "labels.csv", rows())


def widerface(folder, images):
    def rows():
        for name, boxes in images:
            yield f"0--Parade/{name}\n{len(boxes)}\n"
            yield from (f"{x} {y} {w} {h} 0 0 0 0 0 0 \n" for _, x, y, w, h in boxes)

    return write(folder / "wider_face_train_bbx_gt.txt", rows())


def labelme(folder, images):
    for name, boxes in images:
        shapes = [
            {"label": label, "points": triangle(*box), "shape_type": "polygon", "group_id": None}
            for label, *box in boxes
        ]
        content = {"shapes": shapes, "imagePath": name, "imageData": None}
        content |= {"imageWidth": WIDTH, "imageHeight": HEIGHT}
        file = write(folder / f"{name[:-4]}.json", [json.dumps(content)])
    return file


def via(folder, images):
    def entry(name, boxes):
        regions = [
            {
                "shape_attributes": {"name": "rect", "x": x, "y": y, "width": w, "height": h},
                "region_attributes": {"class": label},
            }
            for label, x, y, w, h in boxes
        ]
        return f'"{name}1": {json.dumps({"filename": name, "regions": regions})}'

    return write(folder / "via.json", joined("{", (entry(*image) for image in images), "}"))


def cvat(folder, images):
    def elements():
        labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
        yield f"<annotations><meta><task><labels>{labels}</labels></task></meta>\n"
        for count, (name, boxes) in enumerate(images):
            yield f'<image id="{count}" name="{name}" width="{WIDTH}" height="{HEIGHT}">\n'
            for label, x, y, w, h in boxes:
                yield f'<box label="{label}" xtl="{x}.25" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>\n'
            yield "</image>\n"
        yield "</annotations>\n"

    return write(folder / "annotations.xml", elements())


def labelstudio(folder, images):
    def task(name, boxes):
        size = {"original_width": WIDTH, "original_height": HEIGHT}
        values = [
            {
                "x": x / 6.4,
                "y": y / 4.8,
                "width": w / 6.4,
                "height": h / 4.8,
                "rectanglelabels": [c],
            }
            for c, x, y, w, h in boxes
        ]
        work = {"result": [size | {"value": value} for value in values]}
        return json.dumps({"data": {"image": name}, "annotations": [work]})

    return write(folder / "tasks.json", joined("[", (task(*image) for image in images), "]"))


def coco(folder, images):
    def pieces():
        categories = [{"id": count, "name": name} for count, name in enumerate(CLASSES)]
        yield f'{{"categories": {json.dumps(categories)}, '
        names = []

        def objects():
            for image, (name, boxes) in enumerate(images):
                names.append({"id": image, "file_name": name, "width": WIDTH, "height": HEIGHT})
                for label, *box in boxes:
                    entry = {"image_id": image, "category_id": CLASSES.index(label), "bbox": box}
                    yield json.dumps(entry | {"area": box[2] * box[3]})

        yield from joined('"annotations": [', objects(), "], ")
        yield from joined('"images": [', map(json.dumps, names), "]}")

    return write(folder / "instances.json", pieces())


WRITERS = {
    writer.__name__: writer
    for writer in (voc, yolo, csv, widerface, labelme, via, cvat, labelstudio, coco)
}
