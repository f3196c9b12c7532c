"""Store, compute and show FDO statistics and limits."""

from embtool.cli.declarations import Declaration, Section

DECLARATION = Declaration(Section.PLAN)
