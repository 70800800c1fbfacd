"""`POST /v1/responses`, with no stored state. A request becomes a chat, and the reply is written as items."""
