"""Goal files, read and resolved for a plan."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.analysis.dvh import DvhMetric, DvhMetricKind
from opentps_stfrue.analysis.goals.parser import read_goals
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.structures.model import Structure, StructureSet
from opentps_stfrue.treatment.plan import PlanMetadata
from tests.builders.plans import create_spot_plan

STRUCTURE_NAMES = ("CTV", "PTV56", "Cord", "Lung, left")
STRUCTURE_SET = StructureSet("rs.dcm", tuple(Structure(name, (), np.ones(1, bool)) for name in STRUCTURE_NAMES))


@pytest.fixture
def load_goals(tmp_path):
    """A function that reads the text of a goal file, and resolves the goals for a plan."""

    def load(text, prescriptions_gy=(70.0,), fraction_count=1):
        path = tmp_path / "goals.csv"
        path.write_bytes(text.encode())
        metadata = PlanMetadata("1.2", prescriptions_gy=prescriptions_gy)
        plan = replace(create_spot_plan(), fraction_count=fraction_count, metadata=metadata)
        return read_goals(path).resolve_goals(STRUCTURE_SET, plan)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "CTV, D95 >= 95%\nCord, D0.03cc <= 45.5 Gy\nLung, left, V20Gy < 30%",
        "\ufeffGoals, H&N 70 Gy\r\n\r\nctv;d95%≥95 %\r\n;\r\n"
        'CORD;D0,03cm³≤45,5Gy(RBE)\r\n"Lung, left";V2000cGy<30%;nominal\r\n',
        "# ours\nCTV\tD95\t>=\t95\t%\tof 7000 cGy\rCord D0.03ml =< 4550 cGy\rLung, left: V20\xa0Gy < 30 %",
        "Priority,Limit,Metric,ROI name,Operator\n1,95%,D95,CTV,>=\n"
        '1,4.55E+01 Gy,D0.03cc,Cord,<=\n2,30%,V20Gy,"Lung, left",<',
    ],
    ids=["plain", "European spreadsheet", "tabs and cGy", "table"],
)
def test_read_goals_any_notation_gives_same_goals(load_goals, text):
    assert [(goal.structure, goal.metric, goal.relation, goal.limit) for goal in load_goals(text)] == [
        ("CTV", DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 95), ">=", 66.5),
        ("Cord", DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_CC, 0.03), "<=", 45.5),
        ("Lung, left", DvhMetric(DvhMetricKind.VOLUME_PERCENT_AT_DOSE, 20), "<", 30),
    ]


def test_resolve_goals_percentage_uses_and_names_its_prescription(load_goals):
    text = "CTV, V95% > 99%\nPTV56, D98 >= 95%\nCord, Dmax < 50% of 60 Gy\nctv, prescription 66 Gy"
    goals = load_goals(text, (56.0, 70.0))
    assert [goal.text for goal in goals] == ["V95% of 66 Gy > 99%", "D98 >= 95% of 56 Gy", "Dmax < 50% of 60 Gy"]
    assert (goals[0].metric.level, goals[1].limit, goals[2].limit) == pytest.approx((62.7, 53.2, 30))


@pytest.mark.parametrize(
    "statement", ["Fractions, 35", "35 fx", "Number of fractions; 35", "CTV, prescription 70 Gy in 35 fractions"]
)
def test_resolve_goals_plan_with_fewer_fractions_scales_doses(load_goals, statement):
    """The plan has one fraction, and prescribes 2 Gy."""
    goals = load_goals(f"{statement}\nCTV, D95 >= 95%\nCTV, D2 < 105% of 70 Gy\nCord, V35Gy < 1 cc", (2.0,))
    assert (goals[0].limit, goals[1].limit, goals[2].metric.level, goals[2].limit) == pytest.approx((1.9, 2.1, 1, 1))


def test_resolve_goals_plan_with_more_fractions_raises(load_goals):
    with pytest.raises(InputError, match=r"for 30 fractions, and .* has 35"):
        load_goals("Fractions, 30\nCord, Dmax < 45 Gy", fraction_count=35)


def test_read_goals_worst_case_is_in_direction_of_failure(load_goals):
    goals = load_goals("ROI;Goal;Note\nCTV;D95 >= 60 Gy;worst-case\nCord;mean <= 9 Gy robust (2 mm, 3%);QUANTEC")
    assert [goal.metric.worst_case for goal in goals] == [("lowest", (3, 3.5)), ("highest", (2, 3))]


@pytest.mark.parametrize(
    ("text", "prescriptions_gy", "message"),
    [
        ("CTV, D95 >= 60 Gy\n\nChord, D2 < 4 Gy", (), 'line 3: rs.dcm has no structure "Chord". The nearest is "Cord"'),
        ("CTV, D95 >= 60 Gy\nCord, low please", (), "line 2.*not a valid goal"),
        ("Cord 45 Gy\nCTV, D95 >= 60 Gy", (), "line 1.*not a valid goal"),
        ("Cord, D2 <= 45", (), "line 1.*not a valid goal"),
        ("CTV, V95 > 99%", (70.0,), "V95Gy or V95%"),
        ("CTV, D95Gy > 60 Gy", (), "dose for a volume"),
        ("CTV, V20Gy < 130%", (), "over 100%"),
        ("Cord, Dmax < 4,500 cGy", (), "decimal mark or a thousands separator"),
        ("CTV, D95 >= 95%", (), "which prescription.*states none"),
        ("CTV, D95 >= 95%", (56.0, 70.0), "56 Gy and 70 Gy"),
        ("PTV56, D95 >= 95%", (70.0,), "which prescription"),
        ("Myelon: 45 Gy max\nCTV, D95 >= 60 Gy", (), "line 1.*not a valid goal"),
        ("Worst-case goals\nCTV, D95 >= 60 Gy", (), "line 1.*not a valid goal"),
        ("Prescription, 60\nCTV, D95 >= 95%", (70.0,), "line 1.*not a valid goal"),
        ("Rx 60 Gy\nRx 70 Gy\nCTV, D95 >= 95%", (), "line 2.*is 70 Gy, but an earlier line states 60 Gy"),
        ("ROI,Goal,Phase\nCord,D2 < 4 Gy,boost", (), "line 2: column 3 is unknown"),
        ("Protocol with 35 fractions\nCord, D2 < 4 Gy", (), "line 1.*another fraction count than the plan's 1"),
        ("Fractions, 35\nFractions, 15\nCord, D2 < 4 Gy", (), "line 2.*is 15, but an earlier line states 35"),
        ("", (), "contains no goal"),
    ],
)
def test_read_goals_invalid_or_ambiguous_line_raises_with_location(load_goals, text, prescriptions_gy, message):
    with pytest.raises(InputError, match=f"goals.csv.*{message}"):
        load_goals(text, prescriptions_gy)
