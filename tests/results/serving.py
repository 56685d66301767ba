"""A real `dasktrain serve`, and requests to it."""

import json
import re
import urllib.error
import urllib.request


class Server:
    def __init__(self, project, folder, port=0):
        self.command = project.start("serve", folder, "--port", port)
        self.command.until_it_says("ssh -N")
        self.base, self.port, self.token = re.findall(
            r"(http://\S+:(\d+))/\?token=(\w+)", self.command.output
        )[0]

    def address(self, path):
        return f"{self.base}{path}{'&' if '?' in path else '?'}token={self.token}"

    def ask(self, address, body=None, **headers):
        """The status and the text of the answer."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(urllib.request.Request(address, data, headers)) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, path, **body):
        status, text = self.ask(self.address(path), body)
        assert status == 200, text
        return json.loads(text)
