"""The screenshots of the manual, all of the demo patient.

xvfb-run -a -s "-screen 0 1400x1000x24" python -m benchmarks.gui.pictures
"""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.gui.window import WindowDriver
from tests.public_data import ROOT


def save_task_screenshots(window: WindowDriver, output_directory: Path, tasks: Sequence[str]) -> None:
    """Run each of `tasks` on the current patient, and save the window before the first and after each."""
    window.save_screenshot(output_directory / "choose.png")
    for task in tasks:
        window.run_task(task)
        dvh_window = window.dvh_window
        if dvh_window:
            dvh_window.structure_list.setCurrentRow(dvh_window.structure_list.count() - 1)
            window.save_screenshot(output_directory / "dvhs.png", dvh_window)
            dvh_window.close()
        window.save_screenshot(output_directory / f"{task}.png")


def save_report_screenshot(report_path: Path, output_path: Path) -> None:
    """Save the report from its top to the bottom of its first dose figure."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1000, "height": 900})
        page.goto(report_path.as_uri())
        box = page.locator("#doses img").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": 1000, "height": box["y"] + box["height"]}
        page.screenshot(path=output_path, full_page=True, clip=clip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "pictures")
    output_directory = parser.parse_args().out
    output_directory.mkdir(parents=True, exist_ok=True)
    window = WindowDriver()
    window.run_task("demo")
    # The form shows the path of the goals, so the file is in the working directory.
    with tempfile.NamedTemporaryFile("w", prefix="goals", suffix=".txt", dir=".") as goals_file:
        print("CTV, D95 >= 95%\nSpinalCord, D0.03cc <= 45 Gy", file=goals_file, flush=True)
        window.type_text("goals", Path(goals_file.name).name)
        save_task_screenshots(window, output_directory, ("preview", "generate", "check"))
    save_report_screenshot(window.dvh_window.result.directory / "report.html", output_directory / "report.png")
    window.main_window.close()
    for path in output_directory.glob("*.png"):
        Image.open(path).convert("RGB").save(path, optimize=True)


if __name__ == "__main__":
    main()
