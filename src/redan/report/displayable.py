"""The base class of results: one document gives the terminal's lines, the Markdown and the page."""

from redan.report.document import Document
from redan.report.text import document_lines


class Displayable:
    def document(self) -> Document:
        raise NotImplementedError

    def lines(self) -> list[str]:
        """What the command prints."""
        return document_lines(self.document())

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def markdown(self) -> str:
        """A summary for a pull request."""
        from redan.report.markdown import summary

        return summary(self.document())

    def _repr_html_(self) -> str:
        from redan.report.html import notebook_frame

        return notebook_frame(self.document())
