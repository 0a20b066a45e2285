"""The demo's page in headless Chromium."""

import csv
import json
import re
import shutil
from functools import partial

import pytest
from factories import EXAMPLES
from playwright.sync_api import expect

expect.set_options(timeout=30_000)
HIGHLIGHTED = re.compile(r"\bhighlighted\b")
HTML_LABEL = "<img src=x onerror=document.title=1>"


@pytest.fixture
def page(browser, demo_url):
    """The loaded page. The test fails if the page raises an error or sends a request to another host."""
    violations = []

    def check_request(request):
        if not request.url.startswith((demo_url, "data:", "blob:")):
            violations.append(request.url)

    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: violations.append(error))
        page.on("request", check_request)
        page.goto(demo_url)
        page.wait_for_selector("#examples img")
        yield page
        assert (violations, page.title()) == ([], "nbt")


@pytest.fixture
def coffee_page(page):
    """The page after the coffee example has been uploaded."""
    page.set_input_files("#file", EXAMPLES / "coffee.jpg")
    expect(page.locator("#caption")).to_contain_text("spoon")
    return page


def locate_word_and_box(page, text):
    return page.locator("#caption .word", has_text=text), page.get_by_role("img", name=f"Box of {text}")


def get_border_color(locator):
    return locator.evaluate("node => getComputedStyle(node).borderBottomColor")


def test_editor_shows_caption_and_box_of_upload(coffee_page, captioner):
    expected = captioner.caption(EXAMPLES / "coffee.jpg")
    expect(coffee_page.locator("#caption")).to_have_text(expected.text)
    expect(coffee_page.locator("#template")).to_have_text(expected.template)
    expect(coffee_page.locator("#plot > div")).to_have_count(len(expected.words))
    expect(coffee_page.locator("#alternatives li")).to_have_count(3)
    expect(coffee_page.locator("#comparison-name")).to_contain_text("baseline.safetensors (updown)")

    image_bounds = coffee_page.locator("#preview").bounding_box()
    box_bounds = locate_word_and_box(coffee_page, "spoon")[1].bounding_box()
    left_edge = (box_bounds["x"] - image_bounds["x"]) / image_bounds["width"] * expected.width
    spoon = next(mention for mention in expected.mentions if mention.label == "spoon")
    assert left_edge == pytest.approx(spoon.boxes[0][0], abs=2)


def test_editor_highlights_word_and_box_together(coffee_page):
    spoon_word, spoon_box = locate_word_and_box(coffee_page, "spoon")
    cup_word, cup_box = locate_word_and_box(coffee_page, "cup")
    assert get_border_color(spoon_word) == get_border_color(spoon_box) != get_border_color(cup_word)
    hover_spoon_box = partial(spoon_box.hover, position={"x": 10, "y": spoon_box.bounding_box()["height"] - 10})
    for action, highlighted, other in [
        (spoon_word.hover, spoon_box, cup_box),
        (cup_box.focus, cup_word, spoon_word),
        (hover_spoon_box, spoon_word, cup_word),
        (cup_word.focus, cup_box, spoon_box),
    ]:
        action()
        expect(highlighted).to_have_class(HIGHLIGHTED)
        expect(other).not_to_have_class(HIGHLIGHTED)


def test_editor_steers_without_second_detector_pass(coffee_page, captioner, monkeypatch):
    monkeypatch.setattr(captioner.extractor, "detector", None)
    caption = coffee_page.locator("#caption")
    coffee_page.get_by_label("Drop spoon").first.check()
    expect(caption).not_to_contain_text("spoon")
    coffee_page.get_by_label("Require spoon").first.check()
    expect(caption).to_contain_text("spoon")
    expect(coffee_page.get_by_label("Drop spoon").first).not_to_be_checked()
    coffee_page.fill("#avoid", "coffee, table")
    coffee_page.keyboard.press("Enter")
    expect(caption).not_to_contain_text("coffee")
    coffee_page.fill("#avoid", "spoon")
    coffee_page.keyboard.press("Enter")
    expect(coffee_page.locator("#message")).to_contain_text("avoided")


def test_box_tool_adds_dragged_box_and_escapes_label(coffee_page):
    bounds = coffee_page.locator("#preview").bounding_box()
    coffee_page.mouse.move(bounds["x"] + 0.3 * bounds["width"], bounds["y"] + 0.1 * bounds["height"])
    coffee_page.mouse.down()
    coffee_page.mouse.move(bounds["x"] + 0.7 * bounds["width"], bounds["y"] + 0.7 * bounds["height"], steps=3)
    coffee_page.mouse.up()
    coordinates = [float(field.input_value()) for field in coffee_page.locator("[name=coordinate]").all()]
    assert coordinates == pytest.approx([180, 40, 420, 280], abs=2)
    coffee_page.keyboard.type(HTML_LABEL)
    coffee_page.keyboard.press("Enter")
    expect(coffee_page.locator("#caption")).to_contain_text(HTML_LABEL)
    assert coffee_page.locator("img[src=x]").count() == 0
    coffee_page.get_by_role("button", name="Remove").click()
    expect(coffee_page.locator("#caption")).to_contain_text("cup")


def test_editor_works_by_keyboard_in_narrow_dark_viewport(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    page.get_by_role("button", name="Example: astronaut").press("Enter")
    expect(page.locator("#panel")).to_be_visible()
    page.get_by_label("Neutral words about people").first.press("Space")
    expect(page.locator("#caption")).to_contain_text("person")
    page.get_by_role("button", name="Add a box").press("Enter")
    page.keyboard.type("accordion\n")
    expect(page.locator("#caption")).to_contain_text("accordion")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    text_color = page.evaluate("getComputedStyle(caption).color")
    assert min(map(int, re.findall(r"\d+", text_color))) > 200


def test_editor_accepts_pasted_image_and_webcam_frame(page):
    page.evaluate("""async () => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([await (await fetch("nbt/examples/cat")).blob()], "cat.jpg"));
        document.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
    }""")
    expect(page.locator("#caption")).to_contain_text("cat")
    page.get_by_role("button", name="Use the webcam").click()
    page.wait_for_function("video.videoWidth > 0")
    page.get_by_role("button", name="Capture the image").click()
    expect(page.locator("#viewport")).to_be_visible()
    assert page.evaluate("[preview.naturalWidth > 451, video.srcObject]") == [True, None]


def test_editor_reports_unreadable_file_and_keeps_current_image(coffee_page):
    coffee_page.set_input_files("#file", {"name": "notes.jpg", "mimeType": "image/jpeg", "buffer": b"no image"})
    expect(coffee_page.locator("#message")).to_contain_text("Not an image")
    coffee_page.get_by_label("Drop spoon").first.check()
    expect(coffee_page.locator("#caption")).not_to_contain_text("spoon")


def test_editor_marks_low_confidence(page, captioner, monkeypatch):
    page.set_input_files("#file", EXAMPLES / "coffee.jpg")
    expect(page.locator("#confidence")).to_have_text(re.compile(r"^Confidence \d+%"))
    monkeypatch.setattr(type(captioner.model.calibrator), "predict_probability", lambda *_: 0.0)
    page.set_input_files("#file", EXAMPLES / "cat.jpg")
    expect(page.locator("#caption")).to_contain_text("cat")
    expect(page.locator("#confidence.low")).to_contain_text("Low confidence (0%)")


def test_batch_form_rejects_empty_input_and_offers_downloads(page, cat, tmp_path):
    page.get_by_role("tab", name="Many images").click()
    page.get_by_role("button", name="Caption them").click()
    expect(page.get_by_text("images first")).to_be_visible()

    (tmp_path / "notes.jpg").write_text("no image")
    paths = [shutil.copy(EXAMPLES / "cat.jpg", tmp_path / "-1.jpg"), tmp_path / "notes.jpg", EXAMPLES / "coffee.jpg"]
    page.set_input_files("#uploads input[type=file]", paths)
    expect(page.locator("#uploads .file-preview tr")).to_have_count(3)
    page.get_by_role("button", name="Caption them").click()
    expect(page.get_by_text("not an image").last).to_be_visible()
    download_urls = [link.get_attribute("href") for link in page.locator("#downloads a").all()]
    csv_lines, json_lines = (page.request.get(url).text().splitlines() for url in download_urls)
    assert [row["image"] for row in csv.DictReader(csv_lines)] == ["'-1.jpg", "coffee.jpg"]
    assert json.loads(json_lines[0])["caption"] == cat.text
