"""How calls are awaited on asyncio and trio. Neither is imported until it runs."""
