// Package docs has no API. Its directory holds the manual, and its tests hold
// the code that the manual quotes.
package docs
