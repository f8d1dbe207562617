"""Building a `CheckRequest` from the keywords of the public functions and the site file."""

from typing import Any

from opentps_stfrue.settings.options import AlignmentOptions, CheckRequest, InputSources
from opentps_stfrue.settings.site_file import Site, SiteInput, load_site


def build_check_request(site: SiteInput = None, **keywords: Any) -> CheckRequest:
    """Build the request of a check.

    Args:
        site: The site file, which supplies each option that `keywords` omits or sets to None.
        **keywords: The keywords of the public `check`, except `out`, `progress` and `cancel`.

    Raises:
        InputError: The site file or an option is invalid.
        TypeError: A keyword is unknown.
    """
    overrides = keywords.pop("overrides", None)
    request, site = _build_common_request(site, keywords)
    return request.copy_with_changes(
        machine=site.get_machine_options(),
        dose=site.get_dose_options(),
        overrides=site.get_override_options(overrides),
        contours=site.get_contour_options(),
    )


def build_synthesis_request(site: SiteInput = None, **keywords: Any) -> CheckRequest:
    """Build a request from the keywords of the public `synthesize`. The site file's dose settings are not used."""
    request, _ = _build_common_request(site, keywords)
    return request


def _build_common_request(site: SiteInput, keywords: dict[str, Any]) -> tuple[CheckRequest, Site]:
    """Return a request without the dose-related groups, and the site with `keywords` applied."""
    sources = {name: keywords.pop(name) for name in InputSources.model_fields if name in keywords}
    inputs = InputSources(patient_export=keywords.pop("folder", None), **sources)
    alignment_keywords = {name: keywords.pop(name) for name in AlignmentOptions.model_fields if name in keywords}
    alignment = AlignmentOptions(**alignment_keywords)
    site = load_site(site).override_settings(**keywords)
    request = CheckRequest(
        inputs=inputs,
        alignment=alignment,
        synthesis=site.get_synthesis_options(),
        output=site.get_output_options(),
        site_file=site.source,
    )
    return request, site
