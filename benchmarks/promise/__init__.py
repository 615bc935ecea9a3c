"""Does a program compiled with default options keep its promise on new rows?

Each model is trained here on real data, compiled with its training rows as calibration, and held
by `Program.check` to rows that neither the training nor the compiler saw. No constant of the
compiler may be tuned on these models.
"""
