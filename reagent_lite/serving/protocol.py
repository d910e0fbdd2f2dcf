"""HTTP/1.1 that declines an offer to upgrade, and still reads the request's body."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HttpProtocol(HttpToolsProtocol):
    """Java's HttpClient and `curl --http2` send `Upgrade: h2c`, which a server may ignore.

    httptools stops at the end of such a request's headers, and uvicorn then drops the body. This
    parses the request again without that header.
    """

    _head_to_repeat: bytes | None = None

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self._head_to_repeat is None:  # CONNECT, which the routes refuse
                    return
                data = self._head_to_repeat + data[upgrade.args[0] :]
                self._head_to_repeat = None
                # The old parser has seen a whole request, which may have been the last.
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return

    def on_headers_complete(self) -> None:
        parser = self.parser
        if not parser.should_upgrade() or parser.get_method() == b"CONNECT":
            super().on_headers_complete()
            return
        version = parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._head_to_repeat = b"\r\n".join(lines) + b"\r\n\r\n"

    def on_message_complete(self) -> None:
        if self._head_to_repeat is None:
            super().on_message_complete()
