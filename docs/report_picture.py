"""Make the README's picture of the report: `python -m docs.report_picture RUN`. It needs Chromium."""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

from raygrad import Run
from tests.report.browser import chromium, opened

WIDTH, SCALE = 1280, 1.25

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        report = Run.open(*sys.argv[1:]).report(Path(folder) / "report.html")
        with opened(browser, report, WIDTH, device_scale_factor=SCALE) as page:
            # Down to the first incident.
            last = page.locator("#training, #incidents > .card:first-of-type").last.bounding_box()
            clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 9}
            picture = Image.open(io.BytesIO(page.screenshot(full_page=True, clip=clip)))
    path = Path(__file__).with_name("report.png")
    picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(path, optimize=True)
    print(path)
