"""What a trained model gives: scores, predictions, the report and exports."""
