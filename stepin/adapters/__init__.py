"""Adapters that attach a trial to an agent framework. Each framework's module needs that framework's extra."""
