"""`POST /v1/responses`. A request becomes a chat, and the reply is written as items."""
