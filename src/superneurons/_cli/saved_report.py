"""`superneurons report`: shows a saved report, or converts it."""

from argparse import Namespace

from superneurons._cli.report_files import checked_path, save_all
from superneurons._report import tables
from superneurons._report.report import Report


def main(arguments: Namespace) -> int:
    report = Report.load(arguments.file)
    paths = [checked_path(name, "--save") for name in arguments.save]
    print(report, flush=True)
    if report._prediction:
        print(f"\n{tables.describe_prediction(report._prediction)}", flush=True)
    if not arguments.save:
        print("\nFor charts, add --save report.html.")
    return int(not save_all(report, paths))
