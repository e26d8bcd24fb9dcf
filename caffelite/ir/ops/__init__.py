"""The ops. Each states its result's shape and its gradient; `caffelite.engine` exports what layers use."""
