"""Objects outside the patient that differ from the planning CT: bolus, arms, cushions, immobilisation mask and couch.

`update` is the entry point for objects that are separate from the body. It averages the images over cells
(`surroundings`), estimates the scatter in air (`scatter_haze`), and compares the scans (`detection`).
`attached_objects` handles objects that touch the skin.
"""
