"""The chat in Chromium, with a real client against a scripted model server.

It is a package so that its tests share a browser and servers, which end when they do.
"""
