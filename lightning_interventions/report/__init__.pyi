from .folder import write_report as write_report
