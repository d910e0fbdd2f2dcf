"""The commands as functions: each joins the stages that it needs."""
