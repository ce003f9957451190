"""`superneurons report`: shows a saved report, or converts it."""

from argparse import Namespace

from superneurons._reporting import tables
from superneurons._reporting.report import Report


def main(arguments: Namespace) -> int:
    report = Report.load(arguments.file)
    print(report)
    if report._prediction:
        print(f"\n{tables.describe_prediction(report._prediction)}")
    for path in arguments.save:
        report.save(path)
    if not arguments.save:
        print("\nFor charts, add --save report.html.")
    return 0
