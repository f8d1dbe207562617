# What this plugin adds to OpenTPS, and what it needs. OpenTPS has no plugin loader, so
# `stfrue gui`, `add_panel` and `stfrue doctor` read this file.
name: opentps-stfrue
host:
  distribution: opentps
  versions: ">=3.0.0,<3.1,!=3.0.1"
panels:
  Dose check: opentps_stfrue.gui.panel:CheckPanel
processing_steps:
  segmentation: opentps_stfrue.opentps_adapter.segmentation:PriorSegmentationCT
  synthesis: opentps_stfrue.workflow.synthesize:synthesize
  dose check: opentps_stfrue.workflow.check:check
dose_engines:
  mc: opentps_stfrue.opentps_adapter.dose_calculators:MonteCarloDoseCalculator
  mcsquare: opentps_stfrue.opentps_adapter.mcsquare.runner:simulate_dose
  fast: opentps_stfrue.opentps_adapter.dose_calculators:FastDoseCalculator
