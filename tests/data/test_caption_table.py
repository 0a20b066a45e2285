import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_capture import capture_log
from PIL import Image

from nbt import NbtError
from nbt.data.matching import locate_images
from nbt.data.readers.factory import read_annotations

EXPECTED = {"a.jpg": ("A dog, wet.", 'A "big" dog.'), "sub/b.png": ("Un café.",)}


def read_table_text(directory, text, name="x.csv", encoding="utf-8"):
    (directory / name).write_bytes(text.encode(encoding))
    return read_annotations([directory / name])


def get_captions(annotations):
    return {annotation.id: annotation.captions for annotation in annotations}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csv", 'file_name,caption\na.jpg,"A dog, wet."\nsub/b.png,Un café.\na.jpg,"A ""big"" dog."'),
        (
            "x.CSV",
            "\ufeffMy images;;\r\n;;\r\nCaption ;Notes; File Name\r\n"
            'A dog, wet.;;a.jpg\r\n;;\r\nA "big" dog.;x;a.jpg\r\nUn café.;;sub\\b.png\r\n',
        ),
        ("x.tsv", 'a.jpg\tA dog, wet.\nA.JPG\tA "big" dog.\n./sub/b.png\tUn café.\n'),
        (
            "x.csv",
            "image_name| comment_number| comment\n"
            'a.jpg| 0| A dog, wet.\na.jpg| 1| A "big" dog.\nsub/b.png| 0| Un café.',
        ),
        (
            "x.csv",
            'id,image,caption1,caption2\n7,a.jpg,"A dog,\n wet.","A ""big"" dog."\n'
            "id,image,caption1,caption2\n8,sub/b.png,Un café.,",
        ),
        ("x.jsonl", "\n\n".join(json.dumps({"fileName": key, "text": texts}) for key, texts in EXPECTED.items())),
        ("x.json", json.dumps([{"image": key, "caption": text} for key, texts in EXPECTED.items() for text in texts])),
        ("x.json", json.dumps(EXPECTED)),
    ],
)
def test_table_reads_common_layouts(tmp_path, name, text):
    assert get_captions(read_table_text(tmp_path, text, name)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        pytest.param('file_name,"Author (last, first)",caption,notes\na.jpg,Smith,A cat,blurry', id="quoted-comma"),
        pytest.param('"Author\n(last)",file_name,caption\nSmith,a.jpg,A cat', id="multi-line-header"),
        pytest.param("file_name,caption_en,comment\na.jpg,A cat,too dark", id="caption_en"),
        pytest.param("file_name,comment,English description\na.jpg,too dark,A cat", id="qualified-synonym"),
        pytest.param("file_name,caption_id,text\na.jpg,3,A cat", id="caption_id"),
        pytest.param("file_name,caption,score\na.jpg,A cat,good", id="score-col"),
        pytest.param('file_name,caption,objects\na.jpg,A cat,"cat, mat"', id="objects-col"),
        pytest.param('file_name;caption;objects\na.jpg;A cat;{"cat": 2}', id="object-counts"),
        pytest.param("file_name,caption,set,box,label,width,height\na.jpg,A cat,May,B7,3,640,480", id="homonyms"),
        pytest.param("Photos, captions\n\nfile_name,caption\na.jpg,A cat", id="title-comma"),
        pytest.param("Image, caption\nExported in May\nfile_name,caption\na.jpg,A cat", id="header-like-title"),
        pytest.param(",notes,file_name,caption,notes\n0,x,a.jpg,A cat,y", id="duplicate-unused"),
        pytest.param("file_name,caption,thumbnail\na.jpg,A cat," + "x" * 500_000, id="huge-cell"),
        pytest.param("id,name,caption\n1,a.jpg,A cat", id="file-column-by-content"),
        pytest.param("filepath,filename,caption\nval2014,a.jpg,A cat", id="directory-column"),
    ],
)
def test_table_ignores_unused_columns(tmp_path, text):
    (annotation,) = read_table_text(tmp_path, text)
    assert (annotation.id, annotation.captions, annotation.has_box_annotations) == ("a.jpg", ("A cat",), False)


def test_table_reports_chosen_columns(tmp_path):
    with capture_log() as log:
        read_table_text(tmp_path, "File Name,Caption EN,comment,Split\na.jpg,A cat,too dark,val")
    assert "splits from 'Split', file names from 'File Name' and captions from 'Caption EN'" in log.getvalue()


@pytest.mark.parametrize(("encoding", "delimiter"), [("cp1252", ","), ("utf-16", "\t")])
def test_table_reads_excel_encodings(tmp_path, encoding, delimiter):
    text = "file_name,caption\r\na.jpg,A café\r\nb.jpg,It\u2019s a cup\r\n".replace(",", delimiter)
    annotations = read_table_text(tmp_path, text, "x.txt", encoding)
    assert get_captions(annotations) == {"a.jpg": ("A café",), "b.jpg": ("It\u2019s a cup",)}


@st.composite
def generate_tables(draw):
    """Return an encoding, a header, its rows and the captions in them, with extra columns in any position."""
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))
    punctuation = st.sampled_from(list(",;|\t\"'\n "))
    if encoding == "cp1252":  # A dense run of accented letters is refused as another code page.
        words = st.sampled_from(["café", "It\u2019s", "“Größe”", "piñata", "€5", "dog", "sofa"])
        texts = st.lists(st.tuples(words, punctuation).map("".join), max_size=5).map(" ".join)
    else:
        texts = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]) | punctuation, max_size=20)
    known_names = st.sampled_from(["", "notes", "score", "objects", "comment", "label", "id", "width", "set"])
    names = ["file_name", "caption", *draw(st.lists(known_names | texts.map("about {}".format), max_size=4))]
    captions = draw(st.lists(texts.map("A {}".format), min_size=1, max_size=4))
    rows = [[f"{index}.jpg", caption, *(draw(texts) for _ in names[2:])] for index, caption in enumerate(captions)]
    order = draw(st.permutations(range(len(names))))
    return encoding, [[row[index] for index in order] for row in [names, *rows]], captions


@settings(max_examples=200)
@given(generate_tables(), st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_table_round_trips_csv_module_output(table, delimiter, quoting):
    encoding, rows, captions = table
    caption_index = rows[0].index("caption")
    if rows[0][caption_index + 1 : caption_index + 2] == [""]:  # Text there is taken for a truncated caption.
        rows[0][caption_index + 1] = "notes"
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(rows)
    with tempfile.TemporaryDirectory() as directory:
        annotations = read_table_text(Path(directory), buffer.getvalue(), encoding=encoding)
    expected = {f"{index}.jpg": (" ".join(caption.split()),) for index, caption in enumerate(captions)}
    assert get_captions(annotations) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("name,caption\nRex,A dog.", "no file names"),
        ("file,caption\na.jpg,A dog, wet.", "line 2: has more cells"),
        ("file,caption,\na.jpg,A dog, wet.\nb.jpg,A cup,", "line 2: 'wet.' is in an unnamed column"),
        ("a.jpg, a cat, looking up\nb.jpg, a cup", "line 1: .*put quotation marks around"),
        ("file,caption,comment\na.jpg,,too dark", "column 'caption' is empty"),
        ("file,caption_en,caption_de\na.jpg,A dog.,Ein Hund.", "'caption_en' and 'caption_de' could both"),
        ("file,Caption,caption\na.jpg,A dog.,Wet.", "'Caption' and 'caption' could both"),
        ("small,large,caption\na.jpg,b.jpg,A dog.", "'small' and 'large' could both"),
        ('file,caption\na.jpg,"A dog.\nb.jpg,A 12"\n', "line 2: a quotation mark"),
        ('file,caption\na.jpg,"A dog.\n', "line 2: .*quotation marks"),
        ("file,caption\n,A dog.\nb.jpg,Wet.", "line 2: names no image"),
        ("file,caption,split\na.jpg,A dog.,train\na.jpg,Wet.,test", "line 3: this image is in test here"),
        ("file,caption,split\na.jpg,A dog.,train\nb.jpg,Wet.,", r"b\.jpg has no split"),
        ("file,caption,split\na.jpg,A dog.,later", "split 'later'"),
        ("file,caption,label,bbox\na.jpg,A dog.,dog,1 2 3 4", "'box' or 'xywh'"),
        ("file,caption,label,x1,y1,x2,y2\na.jpg,A dog.,dog,9,9,3,40", "x2 .* x1"),
        ('{"file": "a.jpg", "text": 3}', "line 1: the caption 3 is not text"),
        ('{"file": "a.jpg", "text": "A dog."}\n{"file"', "line 2"),
        ("file,caption\na.jpg," + "x" * 10_001, "over 10,000"),
        ("file,caption,boxes\na.jpg,A dog.,[[1" + "[" * 200_000, "line 2"),
    ],
    ids=lambda value: value[:30],
)
def test_table_error_names_cause(tmp_path, text, message):
    with pytest.raises(NbtError, match=rf"x\.csv.*{message}"):
        read_table_text(tmp_path, text)


def test_table_warns_about_row_with_missing_cell(tmp_path):
    text = 'image_name| comment_number| comment\n1.jpg| 0| A cat.\n1.jpg| 1   A tabby .\n2.jpg| 0| " Tea " is served .'
    with capture_log() as log:
        annotations = read_table_text(tmp_path, text)
    assert get_captions(annotations) == {"1.jpg": ("A cat.",), "2.jpg": ('" Tea " is served .',)}
    assert "too few cells or an empty caption: line 3\n" in log.getvalue()


UPLOAD = "/data/upload/7/1a2b3c4d-cat.jpg"
TEXT_AREA = {"type": "textarea", "from_name": "caption", "value": {"text": ["A cat."]}}


@pytest.mark.parametrize("file_name", ["1a2b3c4d-cat.jpg", "cat.jpg"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csv", f'"annotation_id","caption","captioning","id"\n1,"A cat.","{UPLOAD}",1'),
        ("x.json", json.dumps([{"id": 1, "data": {"captioning": UPLOAD}, "annotations": [{"result": [TEXT_AREA]}]}])),
    ],
)
def test_table_reads_label_studio_captions(tmp_path, name, text, file_name):
    (tmp_path / file_name).touch()
    annotations = read_table_text(tmp_path, text, name)
    assert annotations[0].captions == ("A cat.",)
    assert list(locate_images(annotations, tmp_path).values()) == [str(tmp_path / file_name)]


@pytest.mark.parametrize(
    "text",
    [
        "file,caption,label,x1,y1,x2,y2\na.jpg,Two.,Dog,10,20,50,100\na.jpg,Two.,sea_otter,0,0,100,400",
        "file,caption,label,x,y,width,height\na.jpg,Two.,dog,10,20,40,80\na.jpg,Two.,sea otter,0,0,100,200",
        'file;caption;boxes\na.jpg;Two.;[{"label": "dog", "xywh": [10, 20, 40, 80]}, '
        '{"label": "sea otter", "box": [0, 0, 100, 200]}]',
        "file;caption;class;xmin;ymin;xmax;ymax\na.jpg;Two.;dog;0,1;0,1;0,5;0,5\na.jpg;;sea otter;0;0;1;1",
        '{"file": "a.jpg", "text": "Two.", "boxes": [[10, 20, 50, 100], [0, 0, 100, 200]], '
        '"labels": ["dog", "sea otter"]}',
    ],
)
def test_table_boxes_refer_to_upright_image(tmp_path, text):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "a.jpg", exif=exif)
    (annotation,) = read_table_text(tmp_path, text)
    assert annotation.captions == ("Two.",)
    assert annotation.has_box_annotations
    assert annotation.ground_truth.labels == ("dog", "sea otter")
    np.testing.assert_allclose(annotation.ground_truth.xyxy, [[0.1, 0.1, 0.5, 0.5], [0, 0, 1, 1]])
