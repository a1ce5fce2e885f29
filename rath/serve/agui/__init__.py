"""AG-UI, the protocol of web front ends such as CopilotKit."""
