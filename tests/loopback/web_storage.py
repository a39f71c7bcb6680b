"""A small WebDAV server with TLS, which a test can make redirect, lie or forget features that real servers lack."""

import email.utils
import http.server
import ssl
import subprocess
import threading
import zlib
from urllib.parse import quote, unquote, urlsplit


def make_authority(folder):
    """Returns a folder of CAs, and a server's context whose certificate is good for 127.0.0.1."""
    key, certificate = folder / "key", folder / "certificate"
    options = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    subprocess.run([*new, *options], check=True, capture_output=True)
    name = subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", certificate], text=True).strip()
    (folder / f"{name}.0").write_text(certificate.read_text())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return folder, context


class WebStorage(http.server.ThreadingHTTPServer):
    def __init__(self, folder, context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.host = folder, f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if context else 'http'}://{self.host}"
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.requests = []  # each one's method, path and token
        self.answer = lambda method, path, token: None  # a status and headers, in the place of the usual answer
        self.checksum = lambda data: f"{zlib.adler32(data):08x}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up at any time."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_expect_100(self):
        return True

    def log_message(self, *arguments):
        pass

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def _serve(self):
        path, token = unquote(urlsplit(self.path).path), self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append((self.command, path, token))
        if other := self.server.answer(self.command, path, token):
            self.close_connection = True
            self._send(other[0], {**other[1], "Connection": "close"})
            return
        if "Expect" in self.headers:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            self._send(*getattr(self, self.command.lower())(self.server.folder / path.lstrip("/"), body))
        except FileNotFoundError:
            self._send(404)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def head(self, path, _):
        data = path.read_bytes()
        checksum, changed = self.server.checksum(data), email.utils.formatdate(path.stat().st_mtime, usegmt=True)
        return 200, {"Last-Modified": changed, **({"Digest": f"adler32={checksum}"} if checksum else {})}, data

    def get(self, path, _):
        first, _, last = self.headers.get("Range", "bytes=0-0").removeprefix("bytes=").partition("-")
        return 206, {}, path.read_bytes()[int(first) : int(last) + 1]

    def put(self, path, body):
        path.write_bytes(body)
        return (201,)

    def delete(self, path, _):
        path.unlink()
        return (204,)

    def mkcol(self, path, _):
        path.mkdir()
        return (201,)

    def move(self, path, _):
        path.rename(self.server.folder / unquote(urlsplit(self.headers["Destination"]).path).lstrip("/"))
        return (201,)

    def propfind(self, path, _):
        entries = [
            f"<response><href>/{quote(str(entry.relative_to(self.server.folder)))}</href>"
            f"<getlastmodified>{email.utils.formatdate(entry.stat().st_mtime, usegmt=True)}</getlastmodified>"
            f"<getcontentlength>{entry.stat().st_size}</getcontentlength>{'<collection/>' * entry.is_dir()}</response>"
            for entry in (path, *(path.iterdir() if self.headers["Depth"] == "1" else ()))
        ]
        return 207, {}, f'<multistatus xmlns="DAV:">{"".join(entries)}</multistatus>'.encode()
