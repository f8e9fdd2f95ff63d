"""The prediction loop that scores every view under the Trainer."""
