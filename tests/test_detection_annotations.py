"""COCO's and YOLO's annotations, as people have them, give the right mAP or an error that names the cause."""

import json
import shutil
from pathlib import Path

import pytest

import tflite_gpu_ops as tgo

from .support import detectors
from .support.detectors import NAMES, by_pycocotools, coco_results


@pytest.fixture(scope="module")
def model():
    return tgo.load(detectors.yolo("yolov8"), device="cpu")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The folder, and the results that LiteRT gives."""
    folder = tmp_path_factory.mktemp("original")
    coco, content = detectors.write_scenes(folder), detectors.yolo("yolov8")
    (folder / "model.tflite").write_bytes(content)
    (folder / "names.txt").write_text("\n".join(NAMES))
    return folder, coco_results(coco, folder / "images", lambda x: detectors.yolo_by_litert(content, x, 64))


@pytest.fixture(scope="module")
def want(original):
    return pytest.approx(by_pycocotools(original[0] / "coco.json", original[1]), abs=1e-6)


@pytest.fixture
def coco(original, tmp_path, monkeypatch):
    """Works in a copy of the folder, and gives the content of its COCO file."""
    shutil.copytree(original[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("coco.json").read_text())


@pytest.fixture
def metrics(model, coco):
    def run(annotations="coco.json", encoding="utf-8", **options):
        Path("coco.json").write_text(json.dumps(coco), encoding)
        options = {"labels": NAMES, "workers": 0} | options
        return tgo.evaluate(model, "images", annotations=annotations, **options).metrics

    return run


def test_coco_in_any_letter_case_and_with_little_more_than_boxes(coco, metrics, want):
    for category in coco["categories"]:
        category["name"] = f" {category['name'].upper()}"
    coco["categories"][:0] = [{"id": 0, "name": "red"}, {"id": 1, "name": "blocks"}]
    for number, annotation in enumerate(coco["annotations"]):
        annotation.update(id=number % 2, segmentation=[[1, 2, 3, 4, 5, 6]])
        del annotation["area"], annotation["iscrowd"]
    coco["images"][0]["file_name"] = "C:\\data\\images\\P0.PNG"
    del coco["images"][1]["width"]
    assert metrics(encoding="utf-8-sig") == want


def test_crowd_boxes_count_as_in_pycocotools(coco, metrics, original, want):
    coco["annotations"][0]["iscrowd"] = 1
    crowd = {"id": 99, "image_id": coco["images"][-1]["id"], "bbox": [0, 0, 120, 90], "area": 10800, "iscrowd": 1}
    coco["annotations"] += [crowd | {"id": 90 + key, "category_id": key} for key in detectors.CATEGORY_IDS]
    got = metrics()
    assert got == pytest.approx(by_pycocotools("coco.json", original[1]), abs=1e-6)
    assert got != want


def test_pictures_that_only_one_side_has_are_named_and_left_out(coco, metrics, want):
    coco["images"].append({"id": 1, "file_name": "gone.png"})
    coco["annotations"].append(coco["annotations"][0] | {"image_id": 1})
    shutil.copy("images/p0.png", "images/extra.png")
    with pytest.warns(UserWarning, match="left out") as caught:
        assert metrics() == want
    assert ["'gone.png'" in str(caught[0].message), "'extra.png'" in str(caught[1].message)] == [True, True]


def test_an_unknown_category_is_named_unless_others_are_chosen(coco, metrics, original):
    coco["annotations"] = [x for x in coco["annotations"] if x["category_id"] != 7]
    Path("coco.json").write_text(json.dumps(coco))
    want = by_pycocotools("coco.json", original[1])
    coco["categories"].append({"id": 3, "name": "zebra"})
    coco["annotations"].append(coco["annotations"][0] | {"category_id": 3})
    with pytest.raises(ValueError, match="no label for 'zebra'"):
        metrics()
    assert metrics(categories=["Green", "blue"]) == pytest.approx(want, abs=1e-6)
    with pytest.raises(ValueError, match="'zebra', which is none of the model's labels"):
        metrics(categories=["zebra"])


def test_without_labels_an_offset_turns_ids_into_classes(coco, metrics, want):
    with pytest.raises(ValueError, match="the model has no labels"):
        metrics(labels=None)
    for entries, key in (coco["categories"], "id"), (coco["annotations"], "category_id"):
        for entry in entries:
            entry[key] = detectors.CATEGORY_IDS.index(entry[key]) + 1
    assert metrics(labels=None, class_offset=-1) == want


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"category_id": 5}, "category_id 5, which the file does not list"),
        ("annotations", {"image_id": 5}, "image_id 5, which the file does not list"),
        ("annotations", {"bbox": [1, 1, -2, 3]}, "which is not left, top, width and height"),
        ("annotations", {"bbox": []}, "which is not left, top, width and height"),
        ("categories", {"name": "Green"}, "matches category"),
        ("images", {"id": 47}, "two images have the id 47"),
        ("images", {"file_name": "p1.png"}, "are both the picture 'p1.png'"),
        ("images", {"width": 90, "height": 120}, "for 90x120 pixels, but the picture has 120x90"),
    ],
)
def test_a_fault_in_a_coco_file_is_named(coco, metrics, part, change, message):
    coco[part][0] |= change
    with pytest.raises(ValueError, match=message):
        metrics()


def test_yolo_files_from_windows_with_polygons_and_without_empty_ones(metrics, want):
    assert metrics("labels") == want
    polygons = []
    for line in Path("labels/p0.txt").read_text().splitlines():
        number, x, y, w, h = map(float, line.split())
        polygons.append(f"{number}\t{x - w / 2} {y} {x} {y - h / 2}  {x + w / 2} {y + h / 2} \r\n\r\n")
    Path("labels/p0.txt").unlink()
    Path("labels/P0.TXT").write_text("".join(polygons), "utf-8-sig", newline="")
    Path("labels/p4.txt").unlink()
    assert metrics("labels", labels=None) == want


@pytest.mark.parametrize(
    ("name", "text"), [("labels/classes.txt", "Blue\nGreen\nRed\n"), ("data.yaml", "nc: 3\nnames: [blue, green, red]")]
)
def test_yolos_numbers_go_by_the_data_sets_own_names(metrics, want, name, text):
    for path in Path("labels").iterdir():
        path.write_text("".join(f"{2 - int(x[0])}{x[1:]}\n" for x in path.read_text().splitlines()))
    assert metrics("labels", class_offset=0) != want
    Path(name).write_text(text)
    assert metrics("labels") == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 30 40 10 10", r"p1.txt, line 2: its coordinates are not fractions"),
        ("0 0.5 0.5 0.1 0.1 0.9", "but this has 5"),
        ("0 0.5 0.5 nan 0.1", "not fractions"),
        ("red 0.5 0.5 0.1 0.1", "line 2: .*'red'"),
        ("3 0.5 0.5 0.1 0.1", "p1.txt: there is a class 3, but the model's are 0 to 2"),
    ],
)
def test_a_fault_in_a_yolo_file_is_named(metrics, line, message):
    Path("labels/p1.txt").write_text(f"0 0.5 0.5 0.1 0.1\n{line}")
    with pytest.raises(ValueError, match=message):
        metrics("labels")


def test_numbers_that_are_all_one_off_are_pointed_out(metrics):
    for path in Path("labels").iterdir():
        path.write_text("".join(f"{int(x[0]) + 1}{x[1:]}\n" for x in path.read_text().splitlines() if x[0] != "2"))
    with pytest.warns(UserWarning, match="pass --class-offset -1"):
        assert metrics("labels")["map"] < 0.1
    assert metrics("labels", class_offset=-1)["map"] > 0.5


def test_a_name_finds_a_picture_in_a_folder_below_unless_there_are_two(metrics, want):
    Path("images/a").mkdir()
    Path("images/p0.png").rename("images/a/p0.png")
    assert metrics() == want
    shutil.copytree("images/a", "images/b")
    with pytest.raises(ValueError, match=r"'p0.png' may be 'a/p0.png' or 'b/p0.png'"):
        metrics()


def test_a_users_metric_gets_boxes_as_torchmetrics_takes_them(coco, metrics):
    class Kept(list):
        def update(self, predictions, targets):
            self.extend(zip(predictions, targets, strict=True))

        def compute(self):
            return len(self)

    kept = Kept()
    assert metrics("labels", metrics={"pictures": kept})["pictures"] == 5
    found, known = kept[0]
    x, y, width, height = coco["annotations"][0]["bbox"]
    assert known["boxes"][0].tolist() == pytest.approx([x, y, x + width, y + height])
    assert found["labels"][0] in known["labels"]
    assert found["boxes"].shape == (len(found["scores"]), 4)


def test_yolo_files_without_pictures_are_named(metrics):
    Path("labels/p1.txt").rename("labels/p01.txt")
    with pytest.warns(UserWarning, match="'p01.txt', have no picture"):
        metrics("labels")
    with pytest.raises(ValueError, match=r"has no \.txt file that is named as one of the pictures"):
        metrics("images", task="detection")


def test_eval_writes_cocos_results_and_never_over_the_annotations(coco, command, want):
    arguments = "eval", "model.tflite", "images", "--annotations", "coco.json", "--labels", "names.txt", "--workers", 0
    printed = command(*arguments, "--output", "results.json", "--plot", "curves.svg", "--json")
    assert list(json.loads(printed.out)["metrics"].values()) == [want]
    assert by_pycocotools("coco.json", "results.json") == want
    assert "green: 0." in Path("curves.svg").read_text()
    assert "also an input" in command(*arguments, "--output", "coco.json", status=2).err
    assert json.loads(Path("coco.json").read_text()) == coco
