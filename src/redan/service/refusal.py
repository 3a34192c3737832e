"""The exception by which any part of the service answers a request with an HTTP error."""


class Refusal(Exception):
    """An HTTP status, and a sentence for the client that names the cause and the remedy."""

    def __init__(self, status: int, detail: str, *, retry_after: int | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = {"retry-after": str(retry_after)} if retry_after else {}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"
