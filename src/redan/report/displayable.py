"""What every result can do once it describes itself as a document."""

from redan.report.document import Document


class Displayable:
    def document(self) -> Document:
        raise NotImplementedError

    def markdown(self) -> str:
        """A summary for a pull request."""
        from redan.report.markdown import summary

        return summary(self.document())

    def _repr_html_(self) -> str:
        from redan.report.html import framed

        return framed(self.document())
