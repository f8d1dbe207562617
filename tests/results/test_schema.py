"""The typed records against the keys that results store."""

import json
from types import NoneType, UnionType
from typing import Annotated, TypeAliasType, Union, get_args, get_origin

import pytest

from opentps_stfrue.results import schema
from opentps_stfrue.results.course_schema import CourseRecord
from opentps_stfrue.results.record import parse_record, read_record
from tests.command_outputs import STORED, list_key_paths

RECORD_TYPES = {
    "check": schema.CheckRecord,
    "course": CourseRecord,
    "dose": schema.DoseRecord,
    "plan": schema.PlanRecord,
    "segment": schema.ResultRecord,
    "synthesize": schema.SynthesisRecord,
    "calibrate": schema.ResultRecord,
    "evaluate": schema.EvaluationRecord,
    "paper": schema.PaperRecord,
    "prepare": schema.PreparationRecord,
    "simulate": schema.ResultRecord,
    "train": schema.TrainingRecord,
}
RESEARCH_COMMANDS = ("calibrate", "evaluate", "prepare", "simulate", "train")
ANY_KEY = "*"


def create_example(annotation):
    """Create JSON for a type, with every key of each section. The key of a mapping is `ANY_KEY`."""
    origin = get_origin(annotation)
    arguments = [argument for argument in get_args(annotation) if argument is not NoneType]
    if isinstance(annotation, TypeAliasType):
        return create_example(annotation.__value__)
    if origin in (Annotated, Union, UnionType):
        return create_example(arguments[0])
    if origin is tuple:
        return [create_example(arguments[0])] * (3 if arguments[-1] is ... else len(arguments))
    if origin is dict:
        return {ANY_KEY: create_example(arguments[1])}
    if issubclass(annotation, schema.Section):
        fields = annotation.model_fields
        return {field.alias or name: create_example(field.annotation) for name, field in fields.items()}
    return {str: "text", int: 3, float: 0.25, bool: True}[annotation]


def is_declared(key_path, example):
    for key in key_path.split("."):
        while isinstance(example, list):
            example = example[0]
        if key not in example and ANY_KEY not in example:
            return False
        example = example.get(key, example.get(ANY_KEY))
    return True


@pytest.mark.parametrize("record_type", dict.fromkeys(RECORD_TYPES.values()))
def test_record_with_every_key_round_trips(record_type):
    record = create_example(record_type)
    assert parse_record(record_type, record).to_dict() == record


@pytest.mark.parametrize("command", sorted(RECORD_TYPES.keys() - {"paper"}))
def test_schema_declares_every_pinned_key(command):
    key_paths = json.loads((STORED / "keys.json").read_bytes())[f"{command}/result.json"]
    if command in RESEARCH_COMMANDS:
        key_paths = [path for path in key_paths if not path.startswith("settings.")]
    example = create_example(RECORD_TYPES[command])
    assert [path for path in key_paths if not is_declared(path, example)] == []


def test_schema_declares_every_key_of_a_new_check(check_result):
    example = create_example(schema.CheckRecord)
    assert [path for path in list_key_paths(check_result.record) if not is_declared(path, example)] == []


@pytest.mark.parametrize(
    ("name", "command"), [("result-1", "check"), ("course-1", "course"), ("prepared-1", "prepare")]
)
def test_older_record_round_trips_without_gaining_keys(name, command):
    record = read_record(STORED / name)
    assert parse_record(RECORD_TYPES[command], record).to_dict() == record


def test_unknown_keys_round_trip_at_every_depth():
    record = read_record(STORED / "result-1") | {"accumulated": {"fractions": [1, 2]}}
    record["goals"][0]["priority"] = 1
    record["model"]["domain"]["vendor"] = None
    assert parse_record(schema.CheckRecord, record).to_dict() == record
