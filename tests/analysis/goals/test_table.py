"""Goal tables as spreadsheets and planning systems save them."""

import csv

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.analysis.goals.parser import read_goals
from opentps_stfrue.errors import InputError

EXPECTED_GOALS = [("CTV", "D95 >= 57 Gy"), ("Rückenmark", "D0.03cc <= 45.5 Gy"), ("Lung, left", "V20Gy <= 30%")]
TABLE = [
    ["#", "Priority", "Structure", "Metric", "Operator", "Limit", "Unit", "Comment"],
    [1, "#1", "CTV", "D95", ">=", 57, "Gy", 'Größe; "two"\nlines'],
    [2, "#2", "Rückenmark", "D0.03cc", "<=", 45.5, "Gy", ""],
    [3, "", "Lung, left", "V20Gy", "<=", 30, "%", "#N/A"],
]


def read_goal_texts(path):
    return [(parsed_goal.goal.structure, parsed_goal.goal.text) for parsed_goal in read_goals(path).goals]


def write_text(directory, text):
    path = directory / "goals.csv"
    path.write_text(text, encoding="utf-8")
    return path


def write_workbook(directory, rows, merged_range=None, other_rows=(), other_state="visible"):
    """Write `rows` to the second sheet, and `other_rows` to the first."""
    workbook = openpyxl.Workbook()
    other_sheet = workbook.active
    sheet = workbook.create_sheet("Goals")
    for target, target_rows in ((sheet, rows), (other_sheet, other_rows)):
        for row in target_rows:
            target.append(row)
    if merged_range:
        sheet.merge_cells(merged_range)
    workbook.active = sheet
    other_sheet.sheet_state = other_state
    workbook.save(directory / "goals.xlsx")
    return directory / "goals.xlsx"


@given(
    column_order=st.permutations(range(len(TABLE[0]))),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_read_goals_any_table_layout_gives_same_goals(tmp_path, column_order, delimiter, encoding, quoting):
    rows = [["Head and neck protocol"], [], *([row[index] for index in column_order] for row in TABLE)]
    with (tmp_path / "goals.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read_goal_texts(tmp_path / "goals.csv") == EXPECTED_GOALS
    assert read_goal_texts(write_workbook(tmp_path, rows)) == EXPECTED_GOALS


@pytest.mark.parametrize(
    "text",
    [
        "Structure;Metric;Operator;Limit (Gy)\nCTV;D95;>=;57\nRückenmark;D0.03cc;<=;45,5\nLung, left;V20Gy;<=;30 %",
        "No.;Structure ID;Metric;Operator;Dose [cGy];Volume in %\n# targets;;\n1;CTV;D95;at least;5700;\n2;;;;;\n"
        "3;Rückenmark;D0.03cc;at most;4550;\n4;Lung, left;V20Gy;≤;;30",
        ";ROI;Goal\n0;CTV;D95%[Gy] >= 57\n1;Rückenmark;D0.03cc[cGy]<=4550\n2;Lung, left;V20Gy[%] <= 30%",
        "Priority\tDose\tROI/POI\tClinical goal\tValue\tResult\t% outside grid\n"
        "1\tPlan dose: A\tCTV\tAt least 57.00 Gy (RBE) dose at 95.00 % volume\t58.1 Gy\tOK\t0 %\n"
        "1\tPlan dose: A\tRückenmark\tAt most 4550 cGy (RBE) dose at 0.03 cm³ volume\t3000 cGy\tOK\t0 %\n"
        "2\tPlan dose: A\tLung, left\tAt most 30.00 % volume at 20.00 Gy (RBE) dose\t12 %\tOK\t0 %",
        "| Structure | Goal |\n|---|:--|\n| CTV | D95 >= 57 Gy |\n| Rückenmark | D0.03cc <= 45.5 Gy |\n"
        "| Lung, left | V20Gy <= 30% |",
    ],
    ids=["unit in heading", "two limit columns", "TG-263", "RayStation", "Markdown"],
)
def test_read_goals_clinical_table_notation_gives_same_goals(tmp_path, text):
    assert read_goal_texts(write_text(tmp_path, text)) == EXPECTED_GOALS


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ("Max[Gy] <= 45", "Dmax <= 45 Gy"),
        ("Mean[cGy] < 2600", "Dmean < 26 Gy"),
        ("V20Gy[cc] < 5", "V20Gy < 5 cc"),
        ("At most 26.00 Gy average dose", "Dmean <= 26 Gy"),
        ("At least 700 cm³ volume at 15 Gy dose", "V15Gy >= 700 cc"),
    ],
)
def test_read_goals_vendor_notation_is_normalised(tmp_path, goal, expected):
    assert read_goal_texts(write_text(tmp_path, f"Cord, {goal}")) == [("Cord", expected)]


def test_read_goals_ignored_column_can_state_prescription_and_fractions(tmp_path):
    text = "Priority,Structure,Goal,Prescription (cGy)\nPrescription 70 Gy,,\nFractions,35,\n1,CTV,D95 >= 95%,6000"
    goal_file = read_goals(write_text(tmp_path, text))
    assert (goal_file.prescriptions[""][0], goal_file.fraction_count, goal_file.goals[0].prescription_gy) == (
        70,
        35,
        60,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Structure,Goal\nCTV,D95 >= 57 Gy\n#REF!,Dmax < 45 Gy", "line 3.*error #REF!"),
        ("Structure,Goal\n#N/A,#N/A\nCTV,D95 >= 57 Gy", "line 2.*error #N/A"),
        ("#NAME?,Dmax < 45 Gy\nCTV,D95 >= 57 Gy", "line 1.*error #NAME"),
        ("Structure,Goal\nSpinal canal,as low as possible\nCTV,D95 >= 57 Gy", "line 2.*not a valid goal"),
        ("Structure,Goal\nCTV,D95 >= 57 Gy\n,D2 <= 64 Gy", "line 3.*structure cell.*is empty"),
        ('Structure,Goal,Note\nCTV,D95 >= 57 Gy,"open\nCord,Dmax < 45 Gy,', "line 2.*quotation mark"),
        ("Structure,Metric,Operator,Limit (Gy),Note\nCTV,D95,>=,57,5", 'line 2: "57,5" could be one number'),
        ("Structure,Metric,Operator,Limit (Gy)\nLung,V20Gy,<,30", "line 2.*dose for a volume"),
        ("Structure,Goal,Dose\nCTV,D95 >= 95%,60 Gy", "line 2: column 3 is unknown"),
        (",Structure,Goal\nBoost,CTV,D95 >= 10 Gy", "line 2: column 1 is unknown"),
        ("Structure,Robust goal\nCTV,D95 >= 57 Gy", 'line 2: the heading "robust goal"'),
        ("Structure,Metric,Operator,EQD2 limit\nCord,Dmax,<,50 Gy", 'line 2: the heading "eqd2 limit"'),
        ("Structure,Metric,Operator,Limit (Gy),Planned value (Gy)\nCord,Dmax,<,,33", "line 2.*not a valid goal"),
        ("Structure,Metric,Operator,Limit (cc),Volume (cc)\nCord,V45Gy,<,,33", "line 2.*not a valid goal"),
        ("Priority,Structure,Goal\n#1,CTV,D95 >= 57 Gy\n#2,Cord,ALARA", "line 3.*not a valid goal"),
        ("CTV, D95%[Gy] >= 95%", "line 1.*two units"),
        ("Liver, CV15Gy[cc] >= 700", "line 1.*not a valid goal"),
        ("Cord, Max[EQD2Gy] <= 50", "line 1.*not a valid goal"),
        ("Limits in EQD2\nCord, Dmax < 50 Gy", "line 1.*not a valid goal"),
    ],
)
def test_read_goals_ambiguous_row_raises_with_line_number(tmp_path, text, message):
    with pytest.raises(InputError, match=f"goals.csv, {message}"):
        read_goals(write_text(tmp_path, text))


def test_read_goals_hash_under_header_is_not_a_comment(tmp_path):
    path = write_text(tmp_path, "Structure,Goal\n#Cord,Dmax < 45 Gy")
    assert read_goal_texts(path) == [("#Cord", "Dmax < 45 Gy")]


def test_read_goals_merged_workbook_cell_applies_to_each_row(tmp_path):
    rows = [["Structure", "Goal", "Prescription (Gy)"], ["CTV", "D95 >= 95%", 56], ["CTV", "D2 <= 107%"]]
    goal_file = read_goals(write_workbook(tmp_path, rows, merged_range="C2:C3"))
    assert [parsed_goal.prescription_gy for parsed_goal in goal_file.goals] == [56, 56]


def test_read_goals_note_sheet_or_hidden_sheet_is_skipped(tmp_path):
    assert read_goal_texts(write_workbook(tmp_path, TABLE, other_rows=[["Reviewed in March"]])) == EXPECTED_GOALS
    assert (
        read_goal_texts(write_workbook(tmp_path, TABLE, other_rows=TABLE[:2], other_state="hidden")) == EXPECTED_GOALS
    )


@pytest.mark.parametrize("other_row", [["CTV", "D95 >= 50 Gy"], ["Prescription", "60 Gy"], ["Fractions", 35]])
def test_read_goals_statements_in_two_sheets_raises(tmp_path, other_row):
    with pytest.raises(InputError, match='sheets "Sheet" and "Goals"'):
        read_goals(write_workbook(tmp_path, TABLE, other_rows=[other_row]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["Structure", "Goal"], [], ["#REF!", "Dmax < 45 Gy"]], "row 3.*error #REF!"),
        ([["ROI", "Metric", "Operator", "Limit (%)"], ["CTV", "V57Gy", ">=", 0.95]], "row 2.*0.95% or.* 95%"),
        ([["CTV", "D2", "<=", 1.07, "%"]], "row 1.*1.07% or.* 107%"),
    ],
)
def test_read_goals_ambiguous_workbook_row_raises_with_row_number(tmp_path, rows, message):
    with pytest.raises(InputError, match=f'goals.xlsx, sheet "Goals", {message}'):
        read_goals(write_workbook(tmp_path, rows))


def test_read_goals_small_percentage_as_text_is_accepted(tmp_path):
    rows = [["Priority", "ROI", "Metric", "Operator", "Limit (%)"], [1, "Lens", "V5Gy", "<", "1"]]
    assert read_goal_texts(write_workbook(tmp_path, rows)) == [("Lens", "V5Gy < 1%")]


def test_read_goals_damaged_workbook_raises(tmp_path):
    path = write_workbook(tmp_path, TABLE)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"goals\.xlsx: cannot be read as an Excel workbook"):
        read_goals(path)
