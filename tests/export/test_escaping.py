from html.parser import HTMLParser

import numpy as np
import pytest

import covidapp
from covidapp.core.flags import Flag, FlagCode
from covidapp.export import change, report, table
from covidapp.export.cohort_page import render_cohort_page
from covidapp.render import summary
from covidapp.render.templating import render_fragment

# Has HTML's special characters, an entity and template syntax.
USER_TEXT = """"'></title><mark id="x">&amp; {{ 1 + 1 }}"""


class ParsedHtml(HTMLParser):
    """The tag names of a document, and its decoded text nodes and attribute values."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.texts += [value for _, value in attrs if value]

    def handle_data(self, data):
        self.texts.append(data)


def assert_escaped(html, expected_count):
    parsed = ParsedHtml(html)
    assert "mark" not in parsed.tags
    assert sum(USER_TEXT in text for text in parsed.texts) == expected_count


def test_report_escapes_case_id(covid_slice):
    assert_escaped(report.render_report(covid_slice, USER_TEXT), 2)


def test_change_report_escapes_warnings(covid_slice):
    follow_up = covidapp.FollowUp(covid_slice, covid_slice, False, None, {}, (USER_TEXT,))
    assert_escaped(report.render_notebook_html(change.render_findings(follow_up)), 1)


@pytest.mark.parametrize(("status", "expected_count"), [("refused", 2), ("ok", 5)])
def test_cohort_page_escapes_input_message_and_case_id(status, expected_count):
    row = {"input": USER_TEXT, "case": USER_TEXT, "status": status, "message": USER_TEXT, "slices": 1}
    assert_escaped(render_cohort_page([row]), expected_count)


def test_table_escapes_titles_and_cells():
    assert_escaped(summary.render_table([USER_TEXT, ""], [[USER_TEXT, USER_TEXT]] * 2, row_attributes=['id="a"']), 5)


def test_legend_escapes_title_and_names():
    colors = {USER_TEXT: (0, 0, 0)}
    assert_escaped(summary.render_legend(colors, outlined=colors, title=USER_TEXT), 3)


def test_warning_list_escapes_messages():
    assert_escaped(render_fragment("warning_list", [Flag(FlagCode.NO_SEG, USER_TEXT)], 0), 1)


def test_figures_escape_captions():
    assert_escaped(render_fragment("figures", {USER_TEXT: np.zeros((8, 8), np.uint8)}), 2)


def test_fragment_does_not_escape_concatenated_html():
    assert ("<div>" + summary.render_legend({})).startswith("<div><p")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@name", " =1"])
def test_csv_cells_are_not_formulas(text):
    assert table.escape_text_cell(text) == f"'{text}"
    assert table.escape_path_cell(text) == f"./{text}"
