"""Constrained and multi-objective training with any method.

A method optimizes a single score. It is therefore run several times, each time from an earlier policy and with
different Lagrange multipliers. The result is selected on validation cases from the trained policies and their
interpolations.
"""
