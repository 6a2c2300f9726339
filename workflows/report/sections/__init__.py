"""The sections of the report.

To add one, subclass `base.ReportSection`, write its template in this directory, and list it in `page.SECTION_TYPES`.
"""
