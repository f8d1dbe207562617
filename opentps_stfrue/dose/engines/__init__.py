"""The dose engine protocol, its registry and the engines that need no OpenTPS."""
