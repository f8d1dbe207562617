from opentps_stfrue.synthesis.bundle.calibration_domain import CalibrationDomain

DOMAIN = CalibrationDomain(
    scanner="S",
    kvp=125,
    protocol="Head",
    site="HEAD",
    has_real_scans=True,
    uses_stale_priors=True,
    uses_shading_correction=True,
)
TAGS = {"ManufacturerModelName": "S", "KVP": "125", "ProtocolName": "Head", "BodyPartExamined": "HEAD"}


def test_domain_same_acquisition_has_no_reasons():
    assert DOMAIN.get_out_of_domain_reasons(TAGS, 1.0) == []


def test_domain_different_and_unknown_settings_each_give_a_reason():
    assert len(DOMAIN.get_out_of_domain_reasons(TAGS | {"KVP": "100", "ProtocolName": ""}, 1.0)) == 2


def test_domain_of_scans_without_a_protocol_name_holds_only_such_scans():
    domain = DOMAIN.copy_with_changes(protocol=None, has_unnamed_protocol=True)
    assert domain.get_out_of_domain_reasons(TAGS | {"ProtocolName": ""}, 1.0) == []
    assert len(domain.get_out_of_domain_reasons(TAGS, 1.0)) == 1


def test_domain_of_simulated_scans_excludes_real_scan():
    assert "simulated" in DOMAIN.copy_with_changes(has_real_scans=False).get_out_of_domain_reasons(TAGS, 1.0)[0]
