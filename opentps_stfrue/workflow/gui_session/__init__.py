"""What the GUI's panel needs, without Qt: the form's selection, the tasks, and their outputs.

Importing torch crashes a process that has OpenTPS's window. The tasks therefore run in a worker process, and the
window's process imports every module here except `tasks`.
"""
