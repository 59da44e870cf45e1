"""An MCP server on stdio, whose search tool answers from a JSON file of passages by query."""

import json
import sys
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer


def main() -> None:
    found: dict[str, list[dict[str, Any]]] = json.loads(Path(sys.argv[1]).read_bytes())
    server = MCPServer("library", log_level="WARNING")

    @server.tool()
    def search(query: str) -> list[dict[str, Any]]:
        """Search the library for passages."""
        return found.get(query, [])

    server.run()


if __name__ == "__main__":
    main()
