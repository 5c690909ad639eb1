"""The page of `mi-emotions explore`: a thin face over `tasks.chatting`."""
