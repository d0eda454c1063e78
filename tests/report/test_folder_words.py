"""What `evaluate FOLDER` shows is for people who know only their photos."""

import re

from bs4 import BeautifulSoup

from fecam_cli.report.page import render_page
from fecam_cli.report.rendering import render
from fecam_cli.report.results import ClassScore, Confusion, Unknowns
from fecam_cli.report.tables import classes_table, confusions_table
from tests.report.samples import result

JARGON = re.compile(r"task|top-1|backbone|protocol|recipe|tukey|sample", re.IGNORECASE)
FOLDER = result(
    "fecam-pooled",
    description="recipe vit; Tukey off",
    per_class=[ClassScore(label="hat", samples=4, accuracy=75.0)],
    confusions=[Confusion(label="hat", predicted="cap", count=1, share=25.0)],
    unknowns=Unknowns(known_images=4, refused=0, foreign_images=2, caught=1),
)


def test_the_tables_of_a_folder_have_no_words_of_a_benchmark():
    text = render([classes_table(FOLDER), confusions_table(FOLDER)], "markdown")
    assert JARGON.findall(text) == []


def test_the_csv_of_a_folder_keeps_the_header_that_scripts_read():
    assert render([classes_table(FOLDER)], "csv") == "Class,Images,Top-1 (%)\nhat,4,75.00\n"


def test_the_page_of_a_folder_folds_the_words_of_a_benchmark_away():
    page = BeautifulSoup(render_page([FOLDER], "photos", {}), "html.parser").body
    assert "recipe vit" in page.details.extract().get_text()
    assert JARGON.findall(page.get_text()) == []
